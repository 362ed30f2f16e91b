"""Load files that are not in the page cache, beside plain direct reads and the peers.

Usage: python cold.py FOLDER [--small]; FOLDER holds the built files program.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

WORK = Path(sys.argv[1])
SMALL = "--small" in sys.argv[2:]
MIB, ROUNDS = (32, 1) if SMALL else (2048, 5)
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
BERTH = [str(WORK / "files")]
SHAPES = ["16x4"] if SMALL else ["16x1", "16x4", "16x16", "64x2"]


class Side(NamedTuple):
    program: list[str]
    job: str
    file: str
    half_cached: bool = False


def evict(path: Path, half: bool) -> None:
    """Drop a file from the page cache, or leave every other 64 MiB of it there."""
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    if half:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        stretch = (MIB << 20) // 32
        for offset in range(0, MIB << 20, 2 * stretch):
            os.pread(fd, stretch, offset)
    os.close(fd)


def run(side: Side) -> dict[str, float]:
    path = WORK / side.file
    evict(path, side.half_cached)
    subprocess.check_output([*BERTH, "touch", path])
    figures: dict[str, float] = json.loads(subprocess.check_output([*side.program, side.job, path]))
    evict(path, half=False)
    return figures


def main() -> None:
    subprocess.check_call([*PEER, "make-cold", WORK, str(MIB)])
    try:
        os.close(os.open(WORK / "cold.pt", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        print(f"\n{WORK} has no direct I/O; set TMPDIR to a folder on a disk to measure cold loads")
        return
    plain = {f"plain direct read, {shape} MiB": Side(BERTH, f"direct:{shape}", "cold.safetensors") for shape in SHAPES}
    sides = plain | {
        "plain direct read, keeping nothing": Side(BERTH, "discard:16x2", "cold.safetensors"),
        "berth, .safetensors": Side(BERTH, "load", "cold.safetensors"),
        "berth, tensors at odd offsets": Side(BERTH, "load", "odd.safetensors"),
        "berth, half cached": Side(BERTH, "load", "cold.safetensors", half_cached=True),
        "berth, .pt with its checksums": Side(BERTH, "load", "cold.pt"),
        "safetensors, load and clone": Side(PEER, "clone", "cold.safetensors"),
        "torch.load": Side(PEER, "torch", "cold.pt"),
    }
    rounds = [{name: run(side) for name, side in sides.items()} for _ in range(ROUNDS)]

    def median(name: str, figure: str) -> float:
        return statistics.median(r[name][figure] for r in rounds)

    best = min(median(name, "seconds") for name in plain)
    print(f"\n{MIB} MiB in 256 tensors, not cached; median of {ROUNDS} fresh processes a side, turn about")
    print(f"{'':38}{'time':>9}{'CPU':>10}{'/best read':>12}{'extra MiB':>11}")
    for name in sides:
        seconds = median(name, "seconds")
        extra = f"{(median(name, 'peak') - median(name, 'live')) / 2**20:11.0f}" if name.startswith("berth") else ""
        print(f"{name:38}{seconds * 1000:6.0f} ms{median(name, 'cpu') * 1000:7.0f} ms{seconds / best:12.2f}{extra}")


main()
