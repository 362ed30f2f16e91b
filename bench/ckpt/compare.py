"""Times `berth ckpt last` beside rglob and stat, on trees that are in the cache.

berth is timed as a whole command. Python is timed inside this process, so its
start-up is free. The two take turns, and must agree on the answer.
"""

import argparse
import os
import platform
import statistics
import subprocess
import time
from pathlib import Path


def make_tree(root: Path, files: int, per_folder: int) -> None:
    for i in range(files):
        folder = root / f"version_{i // per_folder}" / "checkpoints"
        if i % per_folder == 0:
            folder.mkdir(parents=True)
        path = folder / f"epoch={i // 100}-step={i}.ckpt"
        path.write_bytes(b"weights " * 8)
        os.utime(path, (1e9 + i, 1e9 + i))
    os.sync()


def compare(berth: str, root: Path, rounds: int) -> tuple[float, float]:
    ours, theirs = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        got = subprocess.run(
            [berth, "ckpt", "last", root], check=True, stdout=subprocess.PIPE, text=True
        )
        middle = time.perf_counter()
        want = max(root.rglob("*.ckpt"), key=lambda p: p.stat().st_mtime)
        theirs.append(time.perf_counter() - middle)
        ours.append(middle - start)
        if Path(got.stdout.strip()) != want.resolve():
            raise SystemExit(f"berth found {got.stdout.strip()}, Python {want}")
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("berth")
    parser.add_argument("work", type=Path)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    files, rounds = (1000, 1) if args.small else (100_000, 9)
    print(
        f"{files} checkpoints, Python {platform.python_version()}, median of {rounds}"
    )
    print(f"{'files a folder':>14} {'berth':>10} {'Python':>10} {'ratio':>6}")
    for per_folder in (10, 100, files):
        root = args.work / str(per_folder)
        make_tree(root, files, per_folder)
        ours, theirs = compare(args.berth, root, rounds)
        print(
            f"{per_folder:14} {ours * 1e3:7.1f} ms {theirs * 1e3:7.1f} ms {theirs / ours:5.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
