"""The peers' side of the file benchmark. Imports are not timed.

Usage: python peer.py make FOLDER MIB MANY
       python peer.py make-cold FOLDER MIB
       python peer.py torch|clone|map FILE
"""

import json
import sys
import time

import safetensors.torch
import torch


def make(folder: str, mib: int, many: int) -> None:
    torch.manual_seed(1)
    row = 1024 * 4
    tensors = {f"layers.{i}.weight": torch.rand((mib << 20) // 300 // row + 1, row // 4) for i in range(300)}
    small = {f"model.layers.{i // 100}.experts.{i % 100}.weight": torch.zeros(8, 16) for i in range(many)}
    for name, value in (("model", tensors), ("many", small)):
        torch.save(value, f"{folder}/{name}.pt")
        safetensors.torch.save_file(value, f"{folder}/{name}.safetensors")
    torch.save({f"w{i}": torch.rand(1024, mib * 32).T for i in range(4)}, f"{folder}/turned.pt")


def make_cold(folder: str, mib: int) -> None:
    """Write a model of round sizes, and one of bytes whose tensors start at odd offsets."""
    noise = torch.randint(2**62, ((mib << 20) // 256 // 8 + 64,)).view(torch.uint8)
    size = (mib << 20) // 256
    model = {f"layers.{i}.weight": noise[:size].clone().view(torch.float16) for i in range(256)}
    torch.save(model, f"{folder}/cold.pt")
    safetensors.torch.save_file(model, f"{folder}/cold.safetensors")
    model = {f"layers.{i}.weight": noise[: size + 2 * i - 255].clone() for i in range(256)}
    safetensors.torch.save_file(model, f"{folder}/odd.safetensors")


def measure(job: str, path: str) -> None:
    checksum = 0
    start, cpu = time.perf_counter(), time.process_time()
    tensors = torch.load(path) if job == "torch" else safetensors.torch.load_file(path)
    if job == "clone":
        tensors = {name: t.clone() for name, t in tensors.items()}
    if job == "map":
        checksum = sum(int(t.view(torch.int64).sum()) for t in tensors.values())
    print(json.dumps({"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu, "checksum": checksum}))


if sys.argv[1] == "make":
    make(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
elif sys.argv[1] == "make-cold":
    make_cold(sys.argv[2], int(sys.argv[3]))
else:
    measure(sys.argv[1], sys.argv[2])
