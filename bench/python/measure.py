"""Times the Python package, each turn in a new interpreter, beside `import json` as a yardstick."""

import argparse
import os
import platform
import statistics
import subprocess
import sys

TURN = """
import time
start = time.perf_counter()
import berth
times = [time.perf_counter() - start]
for _ in range(2):
    start = time.perf_counter()
    claim = berth.claim("64MiB")
    granted = time.perf_counter()
    claim.release()
    times += [granted - start, time.perf_counter() - granted]
print(times[0], times[1], times[3], times[4])
"""
YARDSTICK = "import time; start = time.perf_counter(); import json; print(time.perf_counter() - start)"


def medians(code: str, env: dict[str, str], turns: int) -> str:
    command = [sys.executable, "-c", code]
    rows = [subprocess.run(command, env=env, capture_output=True, check=True).stdout.split() for _ in range(turns)]
    return "".join(f"{statistics.median(map(float, column)) * 1e3:10.1f} ms" for column in zip(*rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cudasim")
    parser.add_argument("state")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    turns = 3 if args.small else 31
    os.makedirs(args.state, exist_ok=True)
    plain = dict(os.environ)
    simulated = {**plain, "LD_LIBRARY_PATH": args.cudasim, "CUDASIM_STATE": args.state, "CUDASIM_DEVICES": "24GiB,24GiB"}
    print(f"Python {platform.python_version()}, median of {turns}")
    print(f"{'':18}{'import':>13}{'first claim':>13}{'next claim':>13}{'release':>13}")
    print(f"{'json':18}{medians(YARDSTICK, plain, turns)}")
    print(f"{'berth, no GPU':18}{medians(TURN, plain, turns)}")
    print(f"{'berth, on cudasim':18}{medians(TURN, simulated, turns)}")


if __name__ == "__main__":
    main()
