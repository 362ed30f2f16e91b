"""Tensors shared with PyTorch through DLPack."""

import importlib.metadata
import os
import sys
import sysconfig
from pathlib import Path

from kit import HERE, Kit, Packer

SECONDS = 20


def pack(p: Packer) -> None:
    p.program("./tools/hardware/dlpack", "dlpack")


def check(k: Kit) -> None:
    device = k.torch_device(k.gpu()["device"])
    torch_version = tuple(int(n) for n in importlib.metadata.version("torch").split(".")[:2])
    if torch_version < (2, 9):
        k.skip("versioned DLPack tensors need PyTorch 2.9")
    pattern = f"libpython{sysconfig.get_python_version()}*.so*"
    libraries = sorted(Path(sysconfig.get_config_var("LIBDIR")).glob(pattern))
    if not libraries:
        k.skip("this Python has no shared library for a Go program to load")
    env = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": os.pathsep.join(sys.path)}
    # In a conda environment the interpreter's own file says where its libraries are.
    env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(libraries[0].parent)]))
    k.run("dlpack", libraries[0], HERE / "scripts" / "share.py", device, env=env)
