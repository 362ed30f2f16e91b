"""The CUDA back end's tests."""

import re

from kit import GIB, Kit, Packer

SECONDS = 20


def pack(p: Packer) -> None:
    p.tests("./internal/driver/cuda", "cuda.test")


def check(k: Kit) -> None:
    k.gpu(free=GIB)
    out = k.run("cuda.test", "-test.v", "-test.run", "^TestOnHardware$", env={"BERTH_TEST_HARDWARE": "1"})
    results = re.findall(r"--- (\w+): TestOnHardware/(\S+)", out)
    k.require(results, f"no test ran:\n{out}")
    k.table("Tests", ["Test", "Result"], [[name, result] for result, name in results])
