"""The example kernel."""

from kit import Kit, Packer

SECONDS = 10


def pack(p: Packer) -> None:
    p.program("./examples/kernel", "kernel")


def check(k: Kit) -> None:
    k.need_kernels()
    out = k.run("kernel").strip()
    k.require(out == "[2.5 5 7.5 10]", f"2.5 times [1 2 3 4] gave {out}")
