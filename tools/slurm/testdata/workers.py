"""Lets Lightning start a second worker by itself, and meets it."""

import os

from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
os.write(1, f"worker {fabric.global_rank} of {fabric.world_size}\n".encode())
fabric.barrier()
