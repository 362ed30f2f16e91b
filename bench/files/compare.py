"""Run each side of the file benchmark in a fresh process, and print them side by side.

Usage: python compare.py FOLDER [--small]; FOLDER holds the built berth and files.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

WORK = Path(sys.argv[1])
SMALL = "--small" in sys.argv[2:]
MIB, MANY, ROUNDS = (16, 500, 1) if SMALL else (1024, 50_000, 5)
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
BERTH = [str(WORK / "files")]
PR_SET_THP_DISABLE = 41


def no_huge_pages() -> None:
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)


def run(side: list[str], job: str, file: str, huge: bool = True) -> dict[str, float]:
    out = subprocess.check_output([*side, job, WORK / file], preexec_fn=None if huge else no_huge_pages)
    figures: dict[str, float] = json.loads(out)
    return figures


def peak_of_command(*args: str) -> int:
    with subprocess.Popen([WORK / "berth", *args], cwd=WORK, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"berth {args[0]} failed")
    return usage.ru_maxrss << 10


def speed() -> None:
    sides = {
        "bare": (BERTH, "bare", "model.safetensors", True),
        "load": (BERTH, "load", "model.safetensors", True),
        "load pt": (BERTH, "load", "model.pt", True),
        "plain bare": (BERTH, "bare", "model.safetensors", False),
        "plain load": (BERTH, "load", "model.safetensors", False),
        "plain load pt": (BERTH, "load", "model.pt", False),
        "map": (BERTH, "map", "model.safetensors", True),
        "torch": (PEER, "torch", "model.pt", True),
        "clone": (PEER, "clone", "model.safetensors", True),
        "peer map": (PEER, "map", "model.safetensors", True),
    }
    rounds: list[dict[str, dict[str, float]]] = [{} for _ in range(ROUNDS)]
    for figures in rounds:
        for name, side in sides.items():
            # On a virtual machine the first to use a kind of page pays the host for it, so each side runs twice.
            for _ in range(1 if SMALL else 2):
                figures[name] = run(*side)
    if (int(rounds[0]["map"]["checksum"]) - int(rounds[0]["peer map"]["checksum"])) % 2**64:
        sys.exit("berth and safetensors mapped different bytes")
    ms = {name: statistics.median(r[name]["seconds"] for r in rounds) * 1000 for name in sides}
    print(f"{MIB} MiB in 300 tensors, cached; median of {ROUNDS} fresh processes a side")
    print(f"{'':38}{'berth':>9}{'peer':>10}{'peer/berth':>12}  {'target':8}peer")
    for what, ours, theirs, target, peer in (
        ("load .safetensors", "load", "bare", ">= 0.77", "bare parallel read into huge pages"),
        ("load .safetensors", "load", "clone", ">= 3", "safetensors, load and clone"),
        ("load .pt", "load pt", "torch", ">= 4", "torch.load"),
        ("load .safetensors, no huge pages", "plain load", "plain bare", "", "bare parallel read, no huge pages"),
        ("load .safetensors, no huge pages", "plain load", "clone", "", "safetensors, load and clone"),
        ("load .pt, no huge pages", "plain load pt", "torch", "", "torch.load"),
        ("map and touch every byte", "map", "peer map", ">= 1", "safetensors"),
    ):
        print(f"{what:38}{ms[ours]:6.0f} ms{ms[theirs]:7.0f} ms{ms[theirs] / ms[ours]:12.2f}  {target:8}{peer}")


def memory() -> None:
    print("\nPeak resident memory beside the tensors, in MiB; the target is 64, plus one tensor that is reordered")
    print(f"{'':50}{'load':>6}{'convert':>9}{'inspect':>9}{'read to open':>15}")
    for what, file in (
        ("300 tensors, .safetensors", "model.safetensors"),
        ("300 tensors, .pt", "model.pt"),
        (f"{MANY} tensors, .safetensors", "many.safetensors"),
        (f"{MANY} tensors, .pt", "many.pt"),
        (f"4 transposed tensors of {MIB // 8} MiB, .pt", "turned.pt"),
    ):
        load = run(BERTH, "load", file)
        convert = peak_of_command("convert", file, "out.safetensors", "--dtype", "bfloat16", "--force")
        inspect = peak_of_command("inspect", file, "--json")
        extra = [n / 2**20 for n in (load["peak"] - load["live"], convert, inspect)]
        print(
            f"{what:50}{extra[0]:6.0f}{extra[1]:9.0f}{extra[2]:9.0f}{run(BERTH, 'open', file)['read'] / 1024:11.0f} KiB"
        )


subprocess.check_call([*PEER, "make", WORK, str(MIB), str(MANY)])
os.sync()  # or writing the files back would run beside the measurements
speed()
memory()
