"""Prints how much PyTorch holds when it is first refused, or null if it is too old for a cap."""

import contextlib
import json

import torch

STEP, MOST = 64 << 20, 3 << 30


def main() -> None:
    held = None
    if tuple(int(n) for n in torch.__version__.split(".")[:2]) >= (2, 10):
        blocks: list[object] = []
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while len(blocks) * STEP < MOST:
                blocks.append(torch.empty(STEP, dtype=torch.uint8, device="cuda"))
        held = len(blocks) * STEP
    print(json.dumps({"torch": torch.__version__, "held": held}))


if __name__ == "__main__":
    main()
