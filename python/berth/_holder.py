"""The `berth claim` process that holds one claim.

It is started without `subprocess`, whose import takes longer than the claim itself. No thread
waits for it, since a thread would make fork unsafe: once it has printed its grant, it writes
any warning straight to this process's standard error.
"""

from __future__ import annotations

import os

from . import _command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

_SIGINT = 2
_SIGTERM = 15


class Holder:
    """Prints its place in line and then its grant on `stdout`, or an error on `stderr`."""

    def __init__(self, flags: list[str], env: dict[str, str]) -> None:
        program = _command.executable()
        self._status: int | None = None
        warnings = _copy_of_stderr()
        self.stdout, stdout_end = _pipe()
        self.stderr, stderr_end = _pipe()
        warnings_fd = max(warnings, stdout_end, stderr_end) + 1
        try:
            self.pid = os.posix_spawn(
                program,
                [program, "claim", f"--warnings-fd={warnings_fd}", *flags],
                env,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, stdout_end, 1),
                    (os.POSIX_SPAWN_DUP2, stderr_end, 2),
                    (os.POSIX_SPAWN_DUP2, warnings, warnings_fd),
                ],
            )
        except (OSError, ValueError) as error:
            self.stdout.close()
            self.stderr.close()
            raise _command.Error(f"cannot run {program}: {error}") from error
        finally:
            for fd in (warnings, stdout_end, stderr_end):
                os.close(fd)

    def poll(self) -> int | None:
        """Returns its exit status, or None if it runs."""
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def stop(self, warn: bool = False) -> int:
        """Makes it leave the line or release the claim, and returns its exit status.

        With `warn` it first says what this process still holds.
        """
        if self.poll() is None:
            os.kill(self.pid, _SIGINT if warn else _SIGTERM)
        return self.wait()

    def _reap(self, options: int) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # it has ended, and this program reaps all its children itself
                self._status = 0
            else:
                self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status


def _copy_of_stderr() -> int:
    try:
        return _copy(2)
    except OSError:  # a daemon has closed it
        with open(os.devnull, "wb") as nowhere:
            return _copy(nowhere.fileno())


def _pipe() -> tuple[BinaryIO, int]:
    reader, writer = os.pipe()
    try:
        return open(reader, "rb"), _copy(writer)
    finally:
        os.close(writer)


def _copy(fd: int) -> int:
    """Returns a copy that is none of the three standard descriptors, which a daemon may have closed."""
    import fcntl

    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
