"""Detached jobs. They live in berth's store, and go on when this process ends."""

from __future__ import annotations

import os
import sys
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
_FRESH_SECONDS = 0.25  # for how long the fields of an unfinished job are taken to be current


class Job:
    """A job, by its id. The fields of `berth ls --json` are its attributes.

    Until the job has ended they follow it, so `job.state` is the state now.
    """

    __module__ = "berth"

    def __init__(self, id: str) -> None:
        self.id = str(id)
        self._fields: dict[str, Any] = {}
        self._read_at = 0.0
        self._listed_with: dict[str, Job] = {}  # one `berth ls` refreshes them all

    def info(self) -> Record:
        """Asks for all fields afresh."""
        self._store(_command.query(["show", "--json", "--", self.id]))
        return Record(self._fields)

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
        self._fields = {}
        _command.output(["cancel", "--", self.id])

    def retry(self, mem: str | int | None = None) -> None:
        """Runs an ended job again, under the same id."""
        self._fields = {}
        _command.output(["retry", *_command.flags({"mem": mem}), "--", self.id], _job_environ())

    def _store(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self._read_at = time.monotonic()

    def _is_stale(self) -> bool:
        return self._fields["state"] not in _ENDED and time.monotonic() - self._read_at > _FRESH_SECONDS

    def _refresh(self) -> None:
        if len(self._listed_with) < 2:
            self.info()
            return
        import json

        done = _command.run(["ls", "--json", "--all"])  # its advice was shown with the listing
        if done.returncode != 0:
            raise _command.failure(done.returncode, done.stderr)
        for row in json.loads(done.stdout)["jobs"]:
            if row["id"] in self._listed_with:
                self._listed_with[row["id"]]._store(row)

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            self.info()
        elif self._is_stale():
            self._refresh()
        return self._fields[name] if name in self._fields else self.info()[name]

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
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str] | float],
    mem: str | int | None = None,
    *,
    gpus: int | None = None,
    name: str | None = None,
    group: str | None = None,
    after: Job | str | Sequence[Job | str] | None = None,
    retries: int | None = None,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, object] | None = None,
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
    words = _words(command)
    options = _command.flags({"mem": mem, "gpus": gpus, "name": name, "group": group, "retries": retries, **flags})
    options += [f"--after={one}" for one in ([after] if isinstance(after, (Job, str)) else after or ())]
    environ = _job_environ()
    environ.update({variable: _text(value) for variable, value in (env or {}).items()})
    folder = None if cwd is None else os.path.expanduser(os.fspath(cwd))
    printed = _command.output(["run", "--detach", "--json", "--quiet", *options, "--", *words], environ, folder)
    return Job(json.loads(printed)["id"])


def _words(command: str | os.PathLike[str] | Sequence[object]) -> list[str]:
    if isinstance(command, os.PathLike):
        return [os.path.join(os.curdir, command)]  # Path drops the ./ that makes it a path
    if isinstance(command, str):
        return ["sh", "-c", command] if command.strip() else []
    return [_text(word) for word in command]


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)


def _job_environ() -> dict[str, str]:
    """Returns this process's environment, in which "python" is this interpreter.

    A notebook's kernel often runs in an environment that nobody has activated.
    """
    environ = outside_own_claims(dict(os.environ))
    folder = os.path.dirname(sys.executable or "")
    path = environ.get("PATH", os.defpath)
    if folder and folder not in path.split(os.pathsep):
        environ["PATH"] = folder + os.pathsep + path
    return environ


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
    listed = {row["id"]: Job(row["id"]) for row in rows}
    for row in rows:
        listed[row["id"]]._store(row)
        listed[row["id"]]._listed_with = listed
    return Table(listed.values(), columns)
