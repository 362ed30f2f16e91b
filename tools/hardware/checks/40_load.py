"""Loading to the GPU beside safetensors, from the page cache."""

import json
import os
import struct

from kit import GIB, MIB, Kit

SECONDS = 35
RUNS = 3


def write_model(path: str, tensors: int, size: int) -> None:
    header = {
        f"layers.{i}.weight": {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]} for i in range(tensors)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = os.urandom(size + tensors)
    with open(path, "wb") as f:
        f.write(struct.pack("<Q", len(text)) + text)
        f.writelines(data[i : i + size] for i in range(tensors))


def check(k: Kit) -> None:
    tensors, size = (4, MIB) if k.small else (64, 16 * MIB)
    device = k.gpu(free=tensors * size + 2 * GIB)["device"]
    write_model("model.safetensors", tensors, size)
    load = ["berth", "load", "model.safetensors", "--device", device, "--json"]
    times = {}
    with k.part("berth"):
        k.require(k.json(*load, "--verify")["verified"], "the GPU holds other bytes than the file")
        times["berth load, with making its context"] = min(k.json(*load)["seconds"] for _ in range(RUNS))
    with k.part("safetensors"):
        command = k.script("load.py", k.torch_device(device), "model.safetensors", RUNS)
        k.need_module("safetensors")
        peer = k.json(*command)
        times["safetensors, with making its context"] = peer["context"] + peer["load"]
        times["safetensors, after that"] = peer["load"]
    rows = [[name, seconds, tensors * size / GIB / seconds] for name, seconds in times.items()]
    k.table(f"{tensors * size // MIB} MiB, best of {RUNS}", ["Loader", "Seconds", "GiB/s"], rows)
