"""replay.py DEVICE MOST_LIVE TRACE...: PyTorch's side of tools/hardware/replay, with the same output."""

from __future__ import annotations

import gzip
import json
import sys
import time
from pathlib import Path

import torch


def read(path: str) -> tuple[list[tuple[str, int | None]], int]:
    """Return each event's id and size, which is None for a free, and the peak of live bytes."""
    events: list[tuple[str, int | None]] = []
    sizes: dict[str, int] = {}
    live = peak = 0
    with gzip.open(path, "rt") as lines:
        for words in (line.split() for line in lines if line.startswith(("a", "f"))):
            if words[0] == "a":
                sizes[words[1]] = int(words[2])
                live += sizes[words[1]]
                peak = max(peak, live)
            else:
                live -= sizes.pop(words[1])
            events.append((words[1], sizes.get(words[1])))
    return events, peak


def replay(events: list[tuple[str, int | None]], divisor: int, device: torch.device) -> float:
    live: dict[str, object] = {}
    began = time.perf_counter()
    for name, size in events:
        if size is None:
            del live[name]
        else:
            live[name] = torch.empty(-(-size // divisor), dtype=torch.uint8, device=device)
    return time.perf_counter() - began


def main() -> None:
    device, most_live = torch.device(sys.argv[1]), int(sys.argv[2])
    on_gpu = device.type == "cuda"
    torch.empty(1, device=device)  # makes the context
    results = []
    for path in sys.argv[3:]:
        events, peak = read(path)
        divisor = peak // most_live + 1
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        cold = replay(events, divisor, device)
        reserved = torch.cuda.max_memory_reserved(device) if on_gpu else 0
        warm = replay(events, divisor, device)
        results.append({"trace": Path(path).name, "divisor": divisor, "peak_reserved": reserved, "cold": cold, "warm": warm})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
