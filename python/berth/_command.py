"""Finds and runs the berth command, and turns its failures into exceptions."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would double the time of the import
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from subprocess import CompletedProcess
    from typing import Any

TIMED_OUT = 124


class Error(Exception):
    """The command failed. The text is its own message, and `status` its exit status."""

    __module__ = "berth"

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Timeout(Error, TimeoutError):
    """There was no room in time, or a job did not end in time."""

    __module__ = "berth"


class CheckpointError(Error):
    """A folder holds saved work, and nothing that is known to be safe to resume from."""

    __module__ = "berth"


def executable() -> str:
    """Returns the command that was installed with this package, or else the one on the path."""
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # It is in PREFIX/bin, above PREFIX/lib/python3.X/site-packages; with --target, beside the package.
    for prefix in (folder, os.path.dirname(os.path.dirname(os.path.dirname(folder)))):
        path = os.path.join(prefix, "bin", "berth")
        if os.path.isfile(path):
            return path
    import shutil

    found = shutil.which("berth")
    if found is None:
        raise Error("the berth command is neither beside this package nor on the path; install the wheel again")
    return found


def flags(options: Mapping[str, object]) -> list[str]:
    """Spells keywords as flags: no_wait=True is --no-wait=true, and devices=[0, 1] is --devices=0,1."""
    return [f"--{name.replace('_', '-')}={_spell(value)}" for name, value in options.items() if value is not None]


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (list, tuple, range, set, frozenset)):
        return ",".join(map(_spell, value))
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".")  # never with an exponent
    return str(value)


def run(
    args: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> CompletedProcess[bytes]:
    """Runs the command to its end, whatever its status."""
    import subprocess

    command = [executable(), *args]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env, cwd=cwd, check=False)
    except OSError as error:
        if cwd is not None and error.filename == cwd:
            raise Error(f"cannot work in the folder {error.filename!r}: {error.strerror}") from error
        raise Error(f"cannot run {command[0]}: {error}") from error


def output(
    args: Sequence[str],
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> bytes:
    """Returns what the command prints, and passes on its warnings."""
    done = run(args, env, cwd)
    if done.returncode != 0:
        raise failure(done.returncode, done.stderr)
    show(done.stderr)
    return done.stdout


def query(args: Sequence[str], env: Mapping[str, str] | None = None) -> Any:
    """Returns the JSON that the command prints."""
    import json

    return json.loads(output(args, env))


def failure(status: int, stderr: bytes, kind: type[Error] = Error) -> Error:
    lines = stderr.decode(errors="replace").splitlines()
    message = "\n".join(line.removeprefix("berth: ") for line in lines)
    if status == TIMED_OUT:
        kind = Timeout
    return kind(message or f"berth ended with status {status}", status)


def show(messages: bytes) -> None:
    """Writes through sys.stderr, which a notebook shows in the running cell."""
    if messages and sys.stderr is not None:
        sys.stderr.write(messages.decode(errors="replace"))
        sys.stderr.flush()
