"""Write snapshot.pickle: an invented run, in the layout of torch.cuda.memory._snapshot().

Its history starts after the weights were loaded, and a second GPU holds a little.
"""

import pickle
from pathlib import Path

MIB = 1 << 20
BASE = 0x7F0000000000
TORCH = "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py"
EINOPS = "/env/lib/python3.12/site-packages/einops/_backends.py"

Record = dict[str, object]


def stack(*frames: tuple[str, int, str]) -> list[Record]:
    native = [("??", 0, "torch::unwind::unwind()"), ("CUDACachingAllocator.cpp", 0, "malloc")]
    return [{"filename": f, "line": n, "name": name} for f, n, name in [*native, *frames]]


WEIGHTS = stack((TORCH, 106, "__init__"), ("/src/app/model.py", 12, "build"))
SCORES = stack((EINOPS, 291, "einsum"), ("/src/app/model.py", 40, "attend"))
LOSS = stack(("/src/app/train.py", 7, "step"))


def block(at: int, size: int, requested: int = 0, frames: list[Record] | None = None) -> Record:
    return {
        "address": BASE + at * MIB,
        "size": size * MIB,
        "requested_size": requested,
        "state": "active_allocated" if requested else "inactive",
        "frames": frames or [],
    }


def segment(device: int, at: int, size: int, *blocks: Record) -> Record:
    return {
        "device": device,
        "address": BASE + at * MIB,
        "total_size": size * MIB,
        "segment_type": "large",
        "is_expandable": False,
        "blocks": list(blocks),
    }


def event(action: str, at: int, size: int, frames: list[Record]) -> Record:
    return {"action": action, "addr": BASE + at * MIB, "size": size, "stream": 0, "frames": frames}


def free(at: int, size: int) -> list[Record]:
    return [event(action, at, size, LOSS) for action in ("free_requested", "free_completed")]


SNAPSHOT = {
    "segments": [
        segment(0, 0, 20, block(0, 8, 8 * MIB, WEIGHTS), block(8, 12)),
        segment(0, 100, 64, block(100, 64)),
        segment(0, 200, 16, block(200, 4, 3 * MIB, LOSS), block(204, 12)),
        segment(1, 300, 2, block(300, 2, 2 * MIB, WEIGHTS)),
    ],
    "device_traces": [
        [
            event("segment_alloc", 100, 64 * MIB, SCORES),
            event("alloc", 100, 64 * MIB, SCORES),
            *free(8, 12 * MIB),
            {"action": "oom", "size": 900 * MIB, "device_free": 0, "stream": 0, "frames": LOSS},
            event("segment_alloc", 200, 16 * MIB, LOSS),
            event("alloc", 200, 3 * MIB, LOSS),
            *free(100, 64 * MIB),
        ],
        [],
    ],
}

if __name__ == "__main__":
    Path(__file__).with_suffix(".pickle").write_bytes(pickle.dumps(SNAPSHOT, protocol=4))
