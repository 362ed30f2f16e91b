"""Builds the hardware kit: one folder that needs neither Go nor a network."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from kit import HERE, MIB, TIME_LIMIT, Packer, load_checks

SIZE_LIMIT = 60 * MIB


def main() -> None:
    parser = argparse.ArgumentParser(prog="pack", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=HERE.parent.parent / "dist" / "berth-kit")
    folder = parser.parse_args().folder.resolve()

    checks = load_checks()
    seconds = sum(check.SECONDS for check in checks.values())
    if seconds > TIME_LIMIT:
        sys.exit(f"pack: the checks' limits add up to {seconds} s, and the kit has {TIME_LIMIT}; lower some SECONDS")
    if folder == HERE or (folder.exists() and any(folder.iterdir()) and not (folder / "runner.py").exists()):
        sys.exit(f"pack: {folder} holds something other than a kit; name a new folder")

    for name in ("bin", "data", "checks", "scripts"):  # an earlier kit's reports stay
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in ("checks", "scripts"):
        shutil.copytree(HERE / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("run", "runner.py", "kit.py"):
        shutil.copy(HERE / name, folder)
    (folder / "bin").mkdir()
    (folder / "data").mkdir()

    packer = Packer(folder)
    packer.program("./cmd/berth", "berth")
    for check in checks.values():
        if hasattr(check, "pack"):
            check.pack(packer)

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= SIZE_LIMIT:
        sys.exit(f"pack: the kit has {size / MIB:.1f} MiB, and the limit is {SIZE_LIMIT // MIB}")
    print(f"{folder}: {size / MIB:.1f} MiB, {len(checks)} checks, at most {seconds} s. Copy it to a GPU machine and start its run.")


if __name__ == "__main__":
    main()
