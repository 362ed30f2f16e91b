"""Prints, as JSON, what the driver does in each case where cudasim had to guess.

A guess is one row of GUESSES. Each runs in a process of its own, since it breaks the
driver's rules on purpose.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from collections.abc import Callable

from libcuda import Driver

MIB = 1 << 20
PAGE = 2 * MIB
PINNED, DEVICE, READ_WRITE = 1, 1, 3
PROPERTIES = struct.pack("<4i16x", PINNED, 0, DEVICE, 0)  # a CUmemAllocationProp
ACCESS = struct.pack("<3i", DEVICE, 0, READ_WRITE)  # a CUmemAccessDesc
INTEGRATED = 18  # a device attribute
OUT = ctypes.byref(ctypes.c_uint64())


class Card(Driver):
    """An open device, with the steps that guesses share."""

    def reserve(self, size: int = 4 * PAGE) -> int:
        return self.get("cuMemAddressReserve", size, 0, 0, 0)

    def create(self, size: int) -> int:
        return self.get("cuMemCreate", size, PROPERTIES, 0)

    def mapped(self, size: int) -> int:
        """Return the start of a range of 8 MiB whose first size bytes are mapped."""
        address = self.reserve()
        self.call("cuMemMap", address, size, 0, self.create(size), 0)
        return address

    def alloc(self, size: int = MIB) -> int:
        return self.get("cuMemAlloc_v2", size)

    def without_context(self, symbol: str, *args: object) -> str:
        self.call("cuCtxSetCurrent", 0)
        return self.status(symbol, *args)

    def twice(self, symbol: str, *args: object) -> str:
        self.call(symbol, *args)
        return self.status(symbol, *args)


def map_twice(c: Card) -> str:
    address, handle = c.reserve(), c.create(PAGE)
    c.call("cuMemMap", address, PAGE, 0, handle, 0)
    return c.status("cuMemMap", address + PAGE, PAGE, 0, handle, 0)


def too_much(c: Card, call: Callable[[int], str]) -> str:
    if c.get("cuDeviceGetAttribute", INTEGRATED, 0) or os.path.exists("/dev/dxg"):
        return "not asked: this driver may grant it"
    return call((c.get("cuDeviceTotalMem_v2", 0) // PAGE + 512) * PAGE)


def odd_pitch(c: Card, symbol: str) -> str:
    on_device = 2  # a CUmemorytype
    source, target = (struct.pack("<7Q", 0, 0, on_device, 0, c.alloc(), 0, pitch) for pitch in (1001, 4099))
    return c.status(symbol, source + target + struct.pack("<2Q", 999, 7))


def context_cost(c: Card) -> str:
    free, total = ctypes.c_uint64(), ctypes.c_uint64()
    c.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return f"{(total.value - free.value) // MIB} MiB"


GUESSES: dict[str, Callable[[Card], object]] = {
    "the granularity": lambda c: c.get("cuMemGetAllocationGranularity", PROPERTIES, 0),
    "mapping half of a handle": lambda c: c.status("cuMemMap", c.reserve(), PAGE, 0, c.create(2 * PAGE), 0),
    "mapping a handle from an offset": lambda c: c.status("cuMemMap", c.reserve(), PAGE, PAGE, c.create(2 * PAGE), 0),
    "mapping a handle at two addresses": map_twice,
    "mapping over a mapping": lambda c: c.status("cuMemMap", c.mapped(PAGE), PAGE, 0, c.create(PAGE), 0),
    "reserving 1 MiB": lambda c: c.status("cuMemAddressReserve", OUT, MIB, 0, 0, 0),
    "creating a handle of 1 MiB": lambda c: c.status("cuMemCreate", OUT, MIB, PROPERTIES, 0),
    "unmapping half of a mapping": lambda c: c.status("cuMemUnmap", c.mapped(2 * PAGE), PAGE),
    "unmapping a hole": lambda c: c.status("cuMemUnmap", c.reserve(), PAGE),
    "freeing addresses that are mapped": lambda c: c.status("cuMemAddressFree", c.mapped(PAGE), 4 * PAGE),
    "copying before cuMemSetAccess": lambda c: c.status("cuMemcpyHtoD_v2", c.mapped(PAGE), b"data", 4),
    "copying past an allocation": lambda c: c.status("cuMemcpyHtoD_v2", c.alloc(512), bytes(1024), 1024),
    "cuMemcpy2D with odd pitches": lambda c: odd_pitch(c, "cuMemcpy2D_v2"),
    "cuMemcpy2DUnaligned with odd pitches": lambda c: odd_pitch(c, "cuMemcpy2DUnaligned_v2"),
    "cuMemFree without a context": lambda c: c.without_context("cuMemFree_v2", c.alloc()),
    "cuStreamSynchronize without a context": lambda c: c.without_context("cuStreamSynchronize", c.get("cuStreamCreate", 1)),
    "cuEventQuery without a context": lambda c: c.without_context("cuEventQuery", c.get("cuEventCreate", 2)),
    "cuMemCreate without a context": lambda c: c.without_context("cuMemCreate", OUT, PAGE, PROPERTIES, 0),
    "cuMemSetAccess without a context": lambda c: c.without_context("cuMemSetAccess", c.mapped(PAGE), PAGE, ACCESS, 1),
    "allocating 0 bytes": lambda c: c.status("cuMemAlloc_v2", OUT, 0),
    "freeing twice": lambda c: c.twice("cuMemFree_v2", c.alloc()),
    "cuMemAlloc of more than the card": lambda c: too_much(c, lambda n: c.status("cuMemAlloc_v2", OUT, n)),
    "cuMemCreate of more than the card": lambda c: too_much(c, lambda n: c.status("cuMemCreate", OUT, n, PROPERTIES, 0)),
    "in use with one context": context_cost,
}

VIEWS = ["", "0,0", "99", "0gpu", "0,99,1"]  # values of CUDA_VISIBLE_DEVICES


def on_card(guess: Callable[[Card], object]) -> object:
    card = Card()
    card.open()
    return guess(card)


def under_view(view: str) -> object:
    os.environ["CUDA_VISIBLE_DEVICES"] = view
    cuda = Driver()
    cuda.call("cuInit", 0)
    return f"{cuda.get('cuDeviceGetCount')} shown"


def in_child(ask: Callable[..., object], argument: object) -> str:
    """Return ask(argument) from a fork of this process, which never starts the driver itself."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            answer = str(ask(argument))
        except (RuntimeError, OSError, AttributeError) as e:  # a refusal, or no such library or symbol
            answer = str(e)
        os.write(writer, answer.encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return answer or "the process crashed"


def main() -> None:
    # With one card to wake, each start of the driver is several times quicker.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    answers = {name: in_child(on_card, guess) for name, guess in GUESSES.items()}
    answers.update({f'CUDA_VISIBLE_DEVICES="{view}"': in_child(under_view, view) for view in VIEWS})
    json.dump(answers, sys.stdout, indent=1)


if __name__ == "__main__":
    main()
