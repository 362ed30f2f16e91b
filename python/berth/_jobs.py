"""Detached jobs. They live in berth's store, and go on when this process ends."""

from __future__ import annotations

import os
import time

from . import _command
from ._claim import outside_own_claims
from ._table import Record, Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from datetime import timedelta
    from typing import Any

_ENDED = ("done", "failed", "cancelled", "lost")
_FRESH_SECONDS = 0.25  # so that a loop over a listing does not ask again for each job


class Job:
    """A job, by its id. The fields of `berth ls --json` are its attributes.

    Until the job has ended they follow it, so `job.state` is the state now.
    """

    __module__ = "berth"

    def __init__(self, id: str, _fields: dict[str, Any] | None = None) -> None:
        self.id = id
        self._fields = _fields
        self._read_at = time.monotonic()

    def info(self) -> Record:
        """Asks for all fields afresh."""
        self._fields = _command.query(["show", "--json", "--", self.id])
        self._read_at = time.monotonic()
        return Record(self._fields or {})

    def wait(self, timeout: str | float | timedelta | None = None) -> int:
        """Waits until the job has ended, and returns its exit status, as `berth wait` does.

        Raises `berth.Timeout` if it has not ended in time. That or an interrupt leaves the job alone.
        """
        done = _command.run(["wait", *_command.flags({"timeout": timeout}), "--", self.id])
        # A job may itself exit with one of berth's statuses, so its record decides.
        fields = self.info()
        if fields.state not in _ENDED:
            raise _command.failure(done.returncode, done.stderr)
        return done.returncode if fields.status is None else int(fields.status)

    def logs(self, tail: int | None = None) -> str:
        """Returns what the job has printed so far, or its last `tail` lines."""
        return _command.output(["logs", *_command.flags({"tail": tail}), "--", self.id]).decode(errors="replace")

    def cancel(self) -> None:
        """Takes the job out of the line, or stops it."""
        self._fields = None
        _command.output(["cancel", "--", self.id])

    def retry(self, mem: str | int | None = None) -> None:
        """Runs an ended job again, under the same id."""
        self._fields = None
        _command.output(["retry", *_command.flags({"mem": mem}), "--", self.id], outside_own_claims(dict(os.environ)))

    def __getitem__(self, name: str) -> Any:
        fields = self._fields
        if fields is None or (fields["state"] not in _ENDED and time.monotonic() - self._read_at > _FRESH_SECONDS):
            fields = self.info()
        return fields[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"a job has no field {name!r}; info() shows them all") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"<berth.Job {self.id} {self.name!r}: {self.state}>"


def submit(
    command: str | Sequence[str | os.PathLike[str] | float],
    mem: str | int | None = None,
    *,
    gpus: int | None = None,
    name: str | None = None,
    group: str | None = None,
    after: Job | str | Sequence[Job | str] = (),
    retries: int | None = None,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    **flags: object,
) -> Job:
    """Puts a command in line, as `berth run --detach` does, and returns at once.

    A list is the command and its arguments; a string is given to the shell. `after` names the
    jobs or groups that must succeed first. `env` adds to this process's environment. Any other
    flag of `berth run` is a keyword, as in max_running=4 or time="2h".
    """
    import json

    if "param" in flags or "from" in flags or "dry_run" in flags:
        raise TypeError("submit makes one job; for a sweep, call it in a loop with group=")
    if isinstance(command, str):
        command = ["sh", "-c", command]
    words = [os.fsdecode(word) if isinstance(word, (bytes, os.PathLike)) else str(word) for word in command]
    options = _command.flags({"mem": mem, "gpus": gpus, "name": name, "group": group, "retries": retries, **flags})
    options += [f"--after={one}" for one in ([after] if isinstance(after, (Job, str)) else after)]
    environ = outside_own_claims({**os.environ, **(env or {})})
    printed = _command.output(["run", "--detach", "--json", "--quiet", *options, "--", *words], environ, cwd)
    return Job(json.loads(printed)["id"])


def jobs(
    *,
    state: str | None = None,
    group: str | None = None,
    since: str | float | timedelta | None = None,
    **flags: object,
) -> Table[Job]:
    """Returns your recent and unfinished jobs, as `berth ls` does. Its other flags are keywords, as in failed=True."""
    options = _command.flags({"state": state, "group": group, "since": since, **flags})
    rows = _command.query(["ls", "--json", *options])["jobs"]
    columns = ["id", "name", "group", "state", "status", "cause", "devices", "claim_bytes", "peak_bytes"]
    return Table((Job(row["id"], row) for row in rows), columns)
