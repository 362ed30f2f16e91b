"""Jobs through the queue.

The jobs are PyTorch's where it can use the GPU, and otherwise allocate from the driver.
"""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import Any

from kit import GIB, MIB, Kit, Skipped

SECONDS = 85


def job(k: Kit, size: int, *until: str) -> list[str]:
    try:
        library = "torch" if k.torch_device("cuda") == "cuda" else "driver"
    except Skipped:
        library = "driver"
    return k.script("job.py", library, size, *until)


def milliseconds(k: Kit, runs: int, *command: object) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        k.run(*command)
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)


def overhead(k: Kit, run: list[str]) -> None:
    runs = 2 if k.small else 20
    command = [*run, "--mem", "64MiB", "--", "true"]
    # In a new TMPDIR no answer of the driver is remembered yet.
    first = milliseconds(k, 1, "env", f"TMPDIR={Path.cwd()}", *command)
    later = milliseconds(k, runs, *command)
    bare = milliseconds(k, runs, "true")
    k.table("What berth run adds", ["Run", "ms"], [["the first", first - bare], [f"later ones, median of {runs}", later - bare]])


def per_process_use(k: Kit, run: list[str], gpu: dict[str, Any]) -> None:
    process = k.start(*run, "--mem", "2GiB", "--", *job(k, 512 * MIB, "use.done"), log="use.log")
    try:
        k.wait_for(lambda: "holding" in Path("use.log").read_text() or process.poll() is not None)
        jobs = k.json("berth", "top", "--json")["jobs"]
    finally:
        Path("use.done").touch()
    status = process.wait()
    log = Path("use.log").read_text()
    k.require(status == 0, log)
    k.require(gpu["uuid"][4:] in log or gpu["uuid"].startswith("MIG"), f"the job was not on {gpu['uuid']}:\n{log}")
    used = next(j["used_bytes"] for j in jobs if j["state"] == "running")
    if used is None:
        k.skip("the driver does not say what a process uses here")
    k.table("A job that holds 512 MiB and a context", ["As berth top shows it, MiB"], [[used // MIB]])
    k.require(512 * MIB <= used <= 2 * GIB, f"berth top shows {used // MIB} MiB")


def racing_jobs(k: Kit, run: list[str], gpu: dict[str, Any]) -> None:
    """Start four jobs of which two fit. If a third were let in, it would run out of memory."""
    claim = gpu["free_bytes"] * 42 // 100
    if gpu["unified"]:
        k.skip("it would fill the host's memory")
    began = time.perf_counter()
    logs = [Path(f"race{i}.log") for i in range(4)]
    command = [*run, "--headroom", "0", "--mem", str(claim), "--", *job(k, claim - GIB, "race.done")]
    jobs = [k.start(*command, log=str(log)) for log in logs]

    def count(word: str) -> int:
        return sum(word in log.read_text() for log in logs)

    try:
        k.wait_for(lambda: count("holding") >= 2 or any(j.poll() is not None for j in jobs))
        at_once = count("started on")
    finally:
        Path("race.done").touch()
    k.require([j.wait() for j in jobs] == [0] * 4 and at_once == 2, "\n".join(log.read_text() for log in logs))
    k.table("Four racing jobs", ["Claim, MiB", "At once", "Seconds"], [[claim // MIB, at_once, time.perf_counter() - began]])


def cap(k: Kit, run: list[str]) -> None:
    k.need_kernels()
    k.need_module("torch")
    found = k.json(*run, "--mem", "2GiB", "--cap", "--", *k.script("cap.py"))
    if found["held"] is None:
        k.skip(f"--cap needs PyTorch 2.10, and this is {found['torch']}")
    k.table("--mem 2GiB --cap", ["PyTorch", "Held at its first refusal, MiB"], [[found["torch"], found["held"] // MIB]])
    k.require(GIB - 128 * MIB <= found["held"] <= GIB, "the cap should be just under 1 GiB")


def check(k: Kit) -> None:
    gpu = k.gpu(free=4 * GIB)
    run = ["berth", "run", "--devices", gpu["uuid"]]
    with k.part("what berth run adds"):
        overhead(k, run)
    with k.part("an unused GPU is idle"):
        k.run(*run, "--no-wait", "--", "true")
    with k.part("per-process use"):
        per_process_use(k, run, gpu)
    with k.part("racing jobs"):
        racing_jobs(k, run, gpu)
    with k.part("--cap"):
        cap(k, run)
