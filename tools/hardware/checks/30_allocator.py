"""The allocator beside PyTorch's, on the same traces.

Each replays a trace twice. The second pass finds its memory cached, so the difference is
the time that the driver took. A trace that the GPU cannot hold is scaled down.
"""

from kit import GIB, MIB, Kit, Packer

SECONDS = 60
TRACES = ["gpt2-train", "llama-decode", "llama-lora", "gnn-train", "resnet-train-infer"]


def pack(p: Packer) -> None:
    p.program("./tools/hardware/replay", "replay")
    for trace in TRACES:
        p.file(f"bench/traces/{trace}.trace.gz", f"{trace}.trace.gz")


def check(k: Kit) -> None:
    gpu = k.gpu(free=2 * GIB)
    paths = [k.data / f"{trace}.trace.gz" for trace in TRACES[: 1 if k.small else None]]
    # PyTorch's fixed segments can need twice what is live.
    most_live = (GIB if k.small else gpu["free_bytes"] - GIB) // 3
    results = []
    with k.part("berth"):
        results += [("berth", r) for r in k.json("replay", gpu["device"], most_live, *paths)]
    for name, setting in (("PyTorch", "False"), ("PyTorch, expandable", "True")):
        with k.part(name):
            command = k.script("replay.py", k.torch_device(gpu["device"]), most_live, *paths)
            results += [(name, r) for r in k.json(*command, env={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{setting}"})]
    rows = [
        [r["trace"], f"1/{r['divisor']}", name, r["peak_reserved"] // MIB, 1e3 * r["cold"], 1e3 * r["warm"], 1e3 * (r["cold"] - r["warm"])]
        for name, r in sorted(results, key=lambda result: result[1]["trace"])
    ]
    header = ["Trace", "Scale", "Allocator", "Peak reserved, MiB", "First pass, ms", "Second pass, ms", "In the driver, ms"]
    k.table("PyTorch's passes include Python's own time, and their difference does not", header, rows)
