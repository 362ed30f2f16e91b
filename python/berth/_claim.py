"""Claims: a `berth claim` process holds each one, and ends with this process."""

from __future__ import annotations

import os
import sys

from . import _command, _cuda, _notebook
from ._holder import Holder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from datetime import timedelta
    from typing import Any

    from typing_extensions import Self

# It names the claim that a process runs inside. A `berth run` that is started there draws
# on that claim, and so never waits behind the process that waits for it.
_LEASE = "BERTH_LEASE"

_held: list[Claim] = []  # oldest first; after a fork, the parent's too


class Claim:
    """Memory that is held for this process and its children. `berth.claim` makes one."""

    __module__ = "berth"

    id: str
    """What `berth top` shows and `berth cancel` takes."""
    device: str
    """The first device, as PyTorch names it in this process: "cuda:1", "mps" or "cpu"."""
    devices: list[str]
    """All of them, for a claim with gpus=N."""
    bytes: int | None
    """The claim on each device, or None if they are held whole."""

    def __init__(self, holder: Holder, grant: dict[str, Any], outer_lease: str | None) -> None:
        self.id = grant["id"]
        self.device = grant["device"]
        self.devices = grant["devices"]
        self.bytes = grant["claim_bytes"]
        self._simulated = grant["simulated"]
        self._holder = holder
        self._owner = os.getpid()
        self._outer_lease = outer_lease
        self._released = False
        self._request: list[str] = []  # its flags
        self._cell: tuple[str, str] | None = None  # the cell that asked for it, and which run of that

    def release(self) -> None:
        """Collects garbage, empties PyTorch's cache, and gives the room to the next in line.

        Tensors that the program still refers to stay on the device, and are then counted as
        anyone's outside the queue. A second call does nothing, nor does one in a forked child.
        """
        if self._owner != os.getpid() or self._released:
            return
        self._released = True
        try:
            _free_memory(self.device)
        finally:
            remaining = claims()
            _set_lease(remaining[-1].id if remaining else self._outer_lease)
            goes_on_unclaimed = not remaining and _notebook.name() is not None  # a script is about to end
            if self._holder.stop(warn=goes_on_unclaimed) != 0:  # it was killed, and a claim outlives that
                _command.run(["cancel", "--", self.id])
            _held.remove(self)  # only now, or another thread's request would draw on it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __getstate__(self) -> dict[str, object]:
        """A copy for another process names the devices, and cannot release them."""
        return {**self.__dict__, "_holder": None, "_owner": None}

    def __repr__(self) -> str:
        from ._table import size

        amount = size(self.bytes) if self.bytes else "all"
        notes = " (simulated)" if self._simulated else ""
        if self._owner == os.getpid() and self not in claims():
            notes += ", released"
        return f"<berth.Claim {self.id}: {amount} of {', '.join(self.devices)}{notes}>"


def claim(
    mem: str | int | None = None,
    *,
    gpus: int | None = None,
    devices: str | int | Sequence[str | int] | None = None,
    timeout: str | float | timedelta | None = None,
    name: str | None = None,
    **flags: object,
) -> Claim:
    """Waits in line for memory on a GPU, and holds it until it is released or this process ends.

    `mem` is a size such as "20GiB", or bytes; without it the claim takes an idle GPU whole. On
    a machine with no GPU it is host memory, and the device is "cpu". Any other flag of
    `berth claim` is a keyword, as in no_wait=True.

    A notebook's cell that is run again keeps the claim that it made, or replaces it if it now
    asks for something else.

    Raises `berth.Timeout` if there is no room in time. An interrupt leaves the line.
    """
    if "pid" in flags:
        raise TypeError("berth.claim is for this process; for another, run `berth claim --pid PID`")
    options = {"mem": mem, "gpus": gpus, "devices": devices, "timeout": timeout, "name": name or _script_name(), **flags}
    request = _command.flags(options)
    cell = _notebook.running_cell()
    kept = _keep_or_release_earlier(cell, request)
    if kept:
        return kept
    env = outside_own_claims(_cuda.environ())
    holder = Holder([f"--pid={os.getpid()}", *request], env)
    try:
        import json  # while the holder starts

        with holder.stdout, holder.stderr:
            grant = _relay_messages(holder)
            if not grant:
                message = holder.stderr.read()
                raise _command.failure(holder.wait(), message)
        granted = Claim(holder, json.loads(grant), env.get(_LEASE))
        granted._request = request
        granted._cell = cell
        _held.append(granted)
        _set_lease(granted.id)
        return granted
    except BaseException:
        holder.stop()
        raise


def claims() -> list[Claim]:
    """Returns the claims that this process holds, oldest first."""
    own = [c for c in _held.copy() if c._owner == os.getpid() and not c._released]
    return [c for c in own if c._holder.poll() != 0]  # a holder exits with 0 after `berth cancel`


def outside_own_claims(env: dict[str, str]) -> dict[str, str]:
    """Changes env so that a request adds to this process's claims, and does not draw on them."""
    for c in _held.copy():
        if c._owner == os.getpid() and env.get(_LEASE) == c.id:
            env.pop(_LEASE, None)
            if c._outer_lease:
                env[_LEASE] = c._outer_lease
    return env


def _keep_or_release_earlier(cell: tuple[str, str] | None, request: list[str]) -> Claim | None:
    """Returns the claim from a cell's last run if it serves this request, and otherwise releases those it made.

    Left alone they would be held twice, or the cell would wait for itself.
    """
    if cell is None:
        return None
    earlier = [c for c in claims() if c._cell and c._cell[0] == cell[0] and c._cell != cell]
    for c in earlier:
        if c._request == request:
            c._cell = cell
            return c
    for c in earlier:
        _command.show(f"berth: releasing claim {c.id}, which this cell made when it last ran\n".encode())
        c.release()
    return None


def _relay_messages(holder: Holder) -> bytes:
    """Shows the place in line until the holder prints its grant. Returns that, or nothing if it failed."""
    others = claims()
    for line in holder.stdout:
        if line.startswith(b"{"):
            return bytes(line)
        _command.show(line)
        if others:  # it may be waiting for itself
            _command.show(f"berth: this process already holds {others}; berth.claims() has them to release\n".encode())
            others = []
    return b""


def _set_lease(lease: str | None) -> None:
    if lease:
        os.environ[_LEASE] = lease
    else:
        os.environ.pop(_LEASE, None)


def _free_memory(device: str) -> None:
    import gc

    gc.collect()
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if device == "mps" and torch.backends.mps.is_available():
        torch.mps.empty_cache()
    elif device.startswith("cuda") and torch.cuda.is_initialized():
        # Some versions open a context on the current device to do this, and that may be someone else's GPU.
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


def _script_name() -> str:
    """Returns what other users see of this process, which is never its arguments."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "python"
    return (_notebook.name() or os.path.basename(script))[:50]
