"""Counts the harm that jobs do which lie about their size, times their ending, and runs sweeps of unknown size."""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

USERS = [61001, 61002, 61003]
# Returns a job's line of sh, given whether it lies.
LineMaker = Callable[[random.Random, bool], str]


@contextmanager
def machine(work: str, gpus: str) -> Iterator[Path]:
    """Gives the commands that follow new GPUs, a new ledger and no history."""
    with tempfile.TemporaryDirectory(dir=work, ignore_cleanup_errors=True) as name:
        os.chdir(name)
        os.mkdir("gpus")
        os.chmod(name, 0o1777)
        os.chmod("gpus", 0o777)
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


def count_failures(folder: Path, label: str, jobs: int, line_of: LineMaker, members: Path | None = None) -> None:
    """Starts jobs of three users all at once, of which every fifth lies. The same ones serve every mode."""
    dice = random.Random(2)
    started = []
    for i in range(jobs):
        user, lies = USERS[i % 3], i % 5 == 4
        home = f"{folder}/home{user}"
        env = os.environ | {"HOME": home, "XDG_STATE_HOME": home}
        join = f"echo $$ >{members} || exit 125; " if members else ""
        become = f"exec setpriv --reuid {user} --regid {user} --clear-groups "
        command = ["sh", "-c", join + become + line_of(dice, lies)]
        job = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        started.append((job, lies))
    failed = [lies for job, lies in started if job.wait() != 0]
    assert not any(job.returncode in (125, 126, 127) for job, _ in started), "berth could not start a job"
    honest = f"{failed.count(False):3} of {jobs - jobs // 5} honest jobs failed"
    print(f"{label:<22} {honest}, and {failed.count(True)} of {jobs // 5} liars", flush=True)


def liars_on_gpus(work: str, mode: str, jobs: int, seconds: float) -> None:
    """Each job loads and then works for up to so many seconds. A liar takes two to eight times its claim."""

    def line_of(dice: random.Random, lies: bool) -> str:
        claim = dice.randint(2, 4) if lies else dice.randint(2, 10)
        takes = dice.randint(8, 15) if lies else claim
        works, loads = dice.uniform(0, seconds), dice.uniform(0, seconds)
        return f"berth run --enforce {mode} --mem {claim}GiB -- hog {takes * 1024 - 600}MiB {works:.3f} {loads:.3f}"

    with machine(work, "24GiB,24GiB,24GiB") as folder:
        subprocess.run(["hog", "1MiB", "0"], check=True, stdout=subprocess.DEVNULL)  # makes the state that the users share
        count_failures(folder, f"GPUs, {mode}", jobs, line_of)


@contextmanager
def memory_cgroup(mib: int) -> Iterator[Path]:
    """Makes a cgroup of either version, with a limit, and yields its list of processes."""
    parent, limit = Path("/sys/fs/cgroup"), "memory.max"
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if ":memory:" in line:
            parent, limit = Path("/sys/fs/cgroup/memory" + line.split(":")[2]), "memory.limit_in_bytes"
    group = parent / f"berth-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / limit).write_text(str(mib << 20))
        yield group / "cgroup.procs"
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.05)
        group.rmdir()


def liars_in_host_memory(work: str, mode: str, jobs: int, seconds: float) -> None:
    """As on GPUs, in a cgroup of 3 GiB that also holds the waiting jobs' berth processes."""

    def line_of(dice: random.Random, lies: bool) -> str:
        claim = 100 if lies else dice.randint(100, 300)
        takes = dice.randint(400, 800) if lies else claim - 20
        works, loads = dice.uniform(0, seconds), dice.uniform(0, seconds)
        # dd holds its buffer until the pipe is read.
        job = f"sleep {loads:.3f}; dd if=/dev/zero bs={takes}M count=1 | (head -c1; sleep {works:.3f}; cat)"
        return f"berth run --devices cpu --enforce {mode} --mem {claim}MiB --headroom 5% -- bash -o pipefail -c '{job}'"

    with machine(work, "") as folder, memory_cgroup(3072) as members:
        count_failures(folder, f"host memory, {mode}", jobs, line_of, members)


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


def compare_sweeps(work: str, small: bool) -> None:
    random.seed(1)
    needs = [random.randint(1024, 10240) for _ in range(8 if small else 200)]
    seconds = 0.2 if small else 2.0
    whole = sweep(work, "whole GPUs", needs, seconds, in_arguments=True, auto=False)
    for label, in_arguments in ("an argument gives the need", True), ("no argument tells the need", False):
        took = sweep(work, f"--mem auto, {label}", needs, seconds, in_arguments=in_arguments, auto=True)
        print(f"{'':<44} {took / whole:6.2f} of the time of whole GPUs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/claims/run")
    parser.add_argument("work")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", choices=["ending", "liars", "host", "sweep"])
    args = parser.parse_args()
    parts = [args.only] if args.only else ["ending", "liars", "host", "sweep"]
    jobs, seconds = (5, 0.1) if args.small else (200, 2.0)
    if os.geteuid() != 0 and {"liars", "host"} & set(parts):
        print("the liars are left out, since only root can be three users")
        parts = [part for part in parts if part not in ("liars", "host")]
    if "ending" in parts:
        time_to_end(args.work, 2 if args.small else 40)
    if "liars" in parts:
        for mode in "driver", "watch", "off":
            liars_on_gpus(args.work, mode, jobs, seconds)
    if "host" in parts:
        for mode in "watch", "off":
            try:
                liars_in_host_memory(args.work, mode, jobs, seconds)
            except OSError as error:
                print(f"host memory, {mode}: left out, since no cgroup can be made: {error}")
    if "sweep" in parts:
        compare_sweeps(args.work, args.small)


if __name__ == "__main__":
    main()
