"""Times the ending of a job that takes promised room, and sweeps of unknown size."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def machine(work: str, gpus: str) -> Iterator[Path]:
    """Gives the commands that follow new GPUs, a new ledger and no history."""
    with tempfile.TemporaryDirectory(dir=work, ignore_cleanup_errors=True) as name:
        os.chdir(name)
        os.mkdir("gpus")
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(
            CUDASIM_DEVICES=gpus, CUDASIM_STATE=f"{name}/gpus", BERTH_LEDGER_DIR=f"{name}/ledger", XDG_STATE_HOME=f"{name}/state"
        )
        yield Path(name)


def berth(*args: str) -> str:
    return subprocess.run(["berth", *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def time_to_end(work: str, rounds: int) -> None:
    """From the moment a job holds another's room until its berth has ended it and returned."""
    times = []
    with machine(work, "24GiB"):
        neighbour = ["berth", "run", "-q", "--mem", "16GiB", "--", "sh", "-c", "echo; read line || true"]
        with subprocess.Popen(neighbour, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as honest:
            assert honest.stdout
            honest.stdout.readline()
            for _ in range(rounds):
                command = ["berth", "run", "--mem", "4GiB", "--", "hog", "8GiB", "60", f"{random.uniform(0.3, 0.5):.3f}"]
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as liar:
                    assert liar.stdout
                    liar.stdout.readline()
                    holds = time.monotonic()
                    assert liar.wait() == 137
                    times.append(1000 * (time.monotonic() - holds))
    print(f"a job in promised room is ended after {statistics.median(times):.0f} ms, at most {max(times):.0f} ms ({rounds} rounds)")


def sweep(work: str, label: str, needs: list[int], seconds: float, *, in_arguments: bool, auto: bool) -> float:
    """Runs a job for each need, in MiB with its context, and returns how long they took."""
    with machine(work, "48GiB,48GiB,48GiB,48GiB") as folder:
        (folder / "needs").write_text("".join(f"{need - 400}MiB\n" for need in needs))
        take = "$2" if in_arguments else '$(sed -n "$1p" needs)'
        (folder / "train").write_text(f"#!/bin/sh\nexec hog {take} {seconds} {seconds / 10}\n")
        (folder / "train").chmod(0o755)
        lines = [f"./train {i} {need - 400}MiB" if in_arguments else f"./train {i}" for i, need in enumerate(needs, 1)]
        (folder / "runs").write_text("\n".join(lines))
        start = time.monotonic()
        berth("run", "-q", "--group", "sweep", "--from", "runs", *(["--mem", "auto"] if auto else []))
        berth("wait", "--group", "sweep")
        took = time.monotonic() - start
        jobs = json.loads(berth("ls", "--all", "--json"))["jobs"]
    assert [job["state"] for job in jobs] == ["done"] * len(needs)
    line = f"{label:<44} {took:6.1f} s"
    ratios = [job["claim_bytes"] / job["peak_bytes"] for job in jobs if job["claim_bytes"] and job["peak_bytes"]]
    if ratios:
        again = sum(job["attempts"] - 1 for job in jobs)
        line += f"  claims over peaks {statistics.mean(ratios) - 1:4.0%}, {len(jobs) - len(ratios)} on whole GPUs, {again} reruns"
    print(line, flush=True)
    return took


def main() -> None:
    work = sys.argv[1]
    small = "--small" in sys.argv
    random.seed(1)
    time_to_end(work, 2 if small else 40)
    needs = [random.randint(1024, 10240) for _ in range(12 if small else 200)]
    seconds = 0.2 if small else 2.0
    whole = sweep(work, "whole GPUs", needs, seconds, in_arguments=True, auto=False)
    for label, in_arguments in ("an argument gives the need", True), ("no argument tells the need", False):
        took = sweep(work, f"--mem auto, {label}", needs, seconds, in_arguments=in_arguments, auto=True)
        print(f"{'':<44} {took / whole:6.2f} of the time of whole GPUs")


if __name__ == "__main__":
    main()
