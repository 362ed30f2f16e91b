"""fill.py MODULE: fills the first GPU through a framework, and prints the card's size and what it held."""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
from collections.abc import Callable

from libcuda import Driver

PIECE = 128 << 20
MOST_PIECES = 32  # so that a limit which does not hold cannot fill the machine


def taker(name: str, cuda: Driver) -> Callable[[], object]:
    """Return a function that takes one piece and, but for the bare driver, runs a kernel on it."""
    module = importlib.import_module(name)
    if name == "torch":
        return lambda: module.ones(PIECE, dtype=module.uint8, device="cuda")
    if name == "cupy":
        return lambda: module.ones(PIECE, dtype="uint8")
    if name == "jax":
        module.devices("gpu")  # it would otherwise fall back to the CPU
        return lambda: module.numpy.ones(PIECE, dtype="uint8").block_until_ready()
    cuda.open()
    return lambda: cuda.get("cuMemAlloc_v2", PIECE)


def main() -> None:
    cuda = Driver()
    take = taker(sys.argv[1], cuda)
    held = []
    try:
        for _ in range(MOST_PIECES):
            held.append(take())  # the pieces must outlive the refusal
    except Exception as refusal:
        if "out of memory" not in str(refusal).lower().replace("_", " "):
            raise
    total = ctypes.c_size_t()
    cuda.call("cuDeviceTotalMem_v2", ctypes.byref(total), 0)
    print(json.dumps({"total": total.value, "held": len(held) * PIECE}))


if __name__ == "__main__":
    main()
