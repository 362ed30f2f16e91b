"""ONNX Runtime's CUDA provider on berth's memory."""

import importlib.util
import os
import sys
from pathlib import Path

from kit import MIB, Kit, Packer

SECONDS = 45

# Cards since Ampere multiply floats with ten bits of mantissa, and the outputs are about 1.
TOLERANCE = 0.05


def pack(p: Packer) -> None:
    p.program("./tools/hardware/onnx", "onnx")


def environment() -> dict[str, str]:
    """Point berth at this Python's onnxruntime-gpu, and that at the CUDA libraries of PyTorch's wheels."""
    folders = [str(lib) for path in sys.path for lib in sorted(Path(path).glob("nvidia/*/lib"))]
    env = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))}
    spec = importlib.util.find_spec("onnxruntime")
    if spec and spec.origin and "BERTH_ONNXRUNTIME" not in os.environ:
        capi = Path(spec.origin).parent / "capi"
        if any(capi.glob("libonnxruntime.so*")):
            env["BERTH_ONNXRUNTIME"] = str(capi)
    return env


def check(k: Kit) -> None:
    device = k.gpu(free=2048 * MIB)["device"]
    env = environment()
    lines = k.run("berth", "doctor", env=env, statuses=(0, 1)).splitlines()
    _, status, detail = next(line for line in lines if line.startswith("onnxruntime ")).split(None, 2)
    if status != "ok" or "CUDA" not in detail:
        k.skip(f"there is no working CUDA build of ONNX Runtime: {detail}")

    r = k.json("onnx", device, env=env)
    with k.part("a first run stays within the limit"):
        k.require(r["peak_bytes"] <= r["limit_bytes"] and not r["overdrafts"], f"it reserved {r['peak_bytes'] // MIB} MiB")
    with k.part("closed models leave nothing"):
        k.require(r["left_bytes"] == 0, f"{r['left_bytes']} bytes are live")
    with k.part("that run gives the right values"):
        k.need_kernels()
        k.require(r["first_run_is_right"], "it does not")
    with k.part("concurrent runs match the CPU's"):
        k.need_kernels()
        row = [round(r["gpu_seconds"] * 1e3, 3), round(r["cpu_seconds"] * 1e3, 3), r["largest_error"]]
        k.table("Eight matrices of 4 MiB, eight runs at a time", ["GPU (ms a run)", "CPU (ms a run)", "Largest error"], [row])
        k.require(r["largest_error"] < TOLERANCE, f"they differ by {r['largest_error']}")
