"""load.py DEVICE FILE RUNS: prints the seconds that a context and the best load with safetensors take."""

import json
import sys
import time

import torch
from safetensors.torch import load_file


def main() -> None:
    device, path, runs = sys.argv[1], sys.argv[2], int(sys.argv[3])
    began = time.perf_counter()
    torch.empty(1, device=device)
    context = time.perf_counter() - began
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        tensors = load_file(path, device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
        del tensors
        torch.cuda.empty_cache()
    print(json.dumps({"context": context, "load": min(times)}))


if __name__ == "__main__":
    main()
