"""What the scenarios share: the ledger as `berth top` sees it, and memory on cudasim."""

import ctypes
import json
import os
import subprocess
import sys
import time

GIB = 1 << 30
BERTH = os.path.join(sys.prefix, "bin", "berth")


def top():
    return json.loads(subprocess.run([BERTH, "top", "--json"], capture_output=True, check=True).stdout)


def ledger():
    """Returns the state and the claim in GiB of everything that berth top lists."""
    return sorted((job["state"], (job["claim_bytes"] or 0) // GIB) for job in top()["jobs"])


def eventually(done):
    deadline = time.monotonic() + 60
    while not done():
        assert time.monotonic() < deadline, top()
        time.sleep(0.02)


def raises(kind, words, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except kind as error:
        assert words in str(error), error
        return
    raise AssertionError(f"no {kind.__name__}")


def allocate(device, gib):
    """Takes memory on a device such as "cuda:1", as PyTorch would, and returns the device's size in GiB."""
    cuda = ctypes.CDLL("libcuda.so.1")
    handle, context, pointer, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDeviceGet(ctypes.byref(handle), int(device.removeprefix("cuda:"))) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(gib * GIB)) == 0
    assert cuda.cuDeviceTotalMem_v2(ctypes.byref(total), handle) == 0
    return round(total.value / GIB)
