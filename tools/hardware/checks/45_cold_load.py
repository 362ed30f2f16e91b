"""Loading to the GPU from the disk, beside a plain direct read."""

import importlib
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

from kit import GIB, MIB, Kit

SECONDS = 30
RUNS = 2
THREADS, PIECE = 16, 4 * MIB
MODEL = "model.safetensors"


def evict() -> None:
    fd = os.open(MODEL, os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(fd)


def direct_read(fd: int) -> float:
    """Return the seconds that reading the file takes, into buffers that are reused."""

    def read(thread: int) -> None:
        with mmap.mmap(-1, PIECE) as buffer:
            for offset in range(thread * PIECE, os.fstat(fd).st_size, THREADS * PIECE):
                os.preadv(fd, [buffer], offset)

    evict()
    began = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read, range(THREADS)))
    return time.perf_counter() - began


def check(k: Kit) -> None:
    tensors, size = (8, 3 * MIB + 1) if k.small else (64, 16 * MIB + 1)  # so that they start at odd offsets
    device = k.gpu(free=tensors * size + 2 * GIB)["device"]
    importlib.import_module("checks.40_load").write_model(MODEL, tensors, size)
    try:
        fd = os.open(MODEL, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        k.skip("the scratch folder has no direct I/O; set TMPDIR to a folder on the disk that holds your models")

    def load(*flags: str) -> float:
        evict()
        return float(k.json("berth", "load", MODEL, "--json", *flags)["seconds"])

    load("--device", device, "--verify")  # fails if the GPU holds other bytes than the file
    times = {
        f"plain direct read on {THREADS} threads": min(direct_read(fd) for _ in range(RUNS)),
        "berth load to the host": min(load("--device", "cpu") for _ in range(RUNS)),
        "berth load to the GPU": min(load("--device", device) for _ in range(RUNS)),
    }
    rows = [[name, seconds, tensors * size / GIB / seconds] for name, seconds in times.items()]
    k.table(f"{tensors * size // MIB} MiB that are not cached, best of {RUNS}", ["Reader", "Seconds", "GiB/s"], rows)
