"""What this process has been given, and the checkpoint that it should resume from."""

from __future__ import annotations

import os

from . import _command, _cuda
from ._claim import claims
from ._table import Record, Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path
    from typing import Literal


def select_device(*, mps: bool = True) -> str:
    """Returns the device to compute on, such as "cuda:1", "mps" or "cpu". It reserves nothing.

    That is the device of this process's newest claim, else its rank's GPU in a distributed
    job, else the default of `berth devices`. With mps=False, Apple's GPU gives way to the CPU.
    """
    held = claims()
    if held:
        device = held[-1].device
    else:
        given = task()
        is_rank = given.world_size > 1
        device = given.device if is_rank else _command.query(["devices", "--json"], _cuda.environ())["default"]
    return "cpu" if device == "mps" and not mps else device


def devices() -> Table[Record]:
    """Returns the GPUs that this process may use, by its own numbers, and then the CPU."""
    rows = _command.query(["devices", "--json"], _cuda.environ())["devices"]
    columns = ["device", "name", "total_bytes", "free_bytes"]
    if any(row["simulated"] for row in rows):
        columns.append("simulated")
    return Table(map(Record, rows), columns)


def cores() -> int:
    """Returns how many cores this process should use, by its scheduler, affinity and cgroup."""
    return int(_command.output(["cores"]))


def workers() -> int:
    """Returns how many worker processes to start: `cores()` under a scheduler, and 1 elsewhere."""
    return int(_command.output(["cores", "--workers"]))


def task() -> Record:
    """Returns the fields of `berth job --json`: rank, world_size, local_rank, device, backend and more."""
    return Record(_command.query(["job", "--json"], _cuda.environ()))


def last_checkpoint(
    root: str | os.PathLike[str],
    pattern: str | Sequence[str] = (),
    *,
    by: Literal["time", "step"] = "time",
    verify: bool = False,
) -> Path | None:
    """Returns the checkpoint under root to resume from, or None on a first run.

    Raises `berth.CheckpointError` if there are only broken ones, or saved tensors in an
    unknown layout: starting afresh would then throw work away.
    """
    from pathlib import Path

    patterns = [pattern] if isinstance(pattern, str) else pattern
    flags = [f"--pattern={p}" for p in patterns] + _command.flags({"by": by, "verify": verify})
    done = _command.run(["ckpt", "last", "--or=", *flags, "--", os.path.expanduser(os.fsdecode(root))])
    if done.returncode != 0:
        raise _command.failure(done.returncode, done.stderr, _command.CheckpointError)
    _command.show(done.stderr)
    path = done.stdout.removesuffix(b"\n")
    return Path(os.fsdecode(path)) if path else None
