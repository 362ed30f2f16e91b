"""NVIDIA's driver through ctypes, for scripts that must not depend on berth or PyTorch."""

from __future__ import annotations

import ctypes
import uuid
from typing import Any


class Driver:
    """libcuda, in which an integer argument is passed as 64 bits."""

    def __init__(self) -> None:
        self.lib = ctypes.CDLL("libcuda.so.1")

    def status(self, symbol: str, *args: Any) -> str:
        """Make a call and return the name of its status, such as SUCCESS or INVALID_VALUE."""
        code = getattr(self.lib, symbol)(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in args))
        name = ctypes.c_char_p()
        self.lib.cuGetErrorName(code, ctypes.byref(name))
        return (name.value or b"%d" % code).decode().replace("CUDA_ERROR_", "").replace("CUDA_", "")

    def call(self, symbol: str, *args: Any) -> None:
        status = self.status(symbol, *args)
        if status != "SUCCESS":
            raise RuntimeError(f"{symbol}: {status}")

    def get(self, symbol: str, *args: Any) -> int:
        """Make a call whose first parameter is its result."""
        out = ctypes.c_uint64()
        self.call(symbol, ctypes.byref(out), *args)
        return out.value

    def open(self) -> None:
        """Start the driver, and make the first device's primary context current."""
        self.call("cuInit", 0)
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", 0))

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", raw, 0)
        return str(uuid.UUID(bytes=raw.raw))
