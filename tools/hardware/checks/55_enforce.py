"""--enforce driver.

Each framework runs unedited in a claim, takes 128 MiB at a time, and must be refused in its own way
just short of it. When all of these pass on a GPU, that mode can become the default.
"""

from __future__ import annotations

from kit import GIB, MIB, Kit

SECONDS = 60
CLAIM = 3 * GIB

# A name, the module that it needs, and its environment.
FRAMEWORKS = [
    ("the driver", "ctypes", {}),
    ("PyTorch", "torch", {}),
    ("PyTorch, expandable segments", "torch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    ("PyTorch, cudaMallocAsync", "torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ("JAX", "jax", {}),
    ("CuPy", "cupy", {}),
]


def check(k: Kit) -> None:
    gpu = k.gpu(free=CLAIM + GIB)
    run = ["berth", "run", "--devices", gpu["uuid"], "--mem", str(CLAIM), "--enforce", "driver", "--"]
    rows = []
    for name, module, env in FRAMEWORKS:
        with k.part(name):
            if module != "ctypes":
                k.need_kernels()
                k.need_module(module)
            found = k.json(*run, *k.script("fill.py", module), env=env)
            rows.append([name, found["total"] // MIB, found["held"] // MIB])
            k.require(found["total"] <= CLAIM, "it sees more than its claim")
            k.require(CLAIM // 3 <= found["held"] <= CLAIM, f"it held {found['held'] // MIB} MiB at its refusal")
    k.table(f"In a claim of {CLAIM // MIB} MiB", ["Program", "Card, MiB", "Held at its refusal, MiB"], rows)
