"""Lets the command number GPUs as this process does.

CUDA reads CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER once, when it starts. Until then the
command inherits them and sees what this process will see. Afterwards they may have been
changed to no effect, so the driver is asked what it shows. Nothing here loads or starts it.
"""

from __future__ import annotations

import os

_DRIVER = "libcuda.so.1"
_NOT_INITIALIZED = 3


def environ() -> dict[str, str]:
    """Returns the environment in which the command sees this process's GPUs, in its order."""
    env = dict(os.environ)
    uuids = _started_devices()
    if uuids:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    return env


def _started_devices() -> list[str]:
    if not _is_loaded():
        return []
    import ctypes
    import uuid

    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return []
    context = ctypes.c_void_p()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) == _NOT_INITIALIZED:  # or only before a fork
        return []
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    names = []
    for index in range(count.value):
        device = ctypes.c_int()
        card = ctypes.create_string_buffer(16)
        own = ctypes.create_string_buffer(16)
        # The first form gives a MIG slice its card's UUID. Drivers before 470 have no other.
        get_own = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid(card, device) or get_own(own, device):
            return []
        prefix = "GPU" if own.raw == card.raw else "MIG"
        names.append(f"{prefix}-{uuid.UUID(bytes=own.raw)}")
    return names


def _is_loaded() -> bool:
    try:
        with open("/proc/self/maps", "rb") as maps:
            return b"/libcuda.so" in maps.read()
    except OSError:  # macOS
        return False
