"""job.py torch|driver BYTES [FILE]: holds BYTES of the first GPU until FILE exists."""

import os
import sys
import time

from libcuda import Driver


def main() -> None:
    library, size = sys.argv[1], int(sys.argv[2])
    cuda = Driver()
    if library == "torch":
        import torch

        held = torch.ones(size, dtype=torch.uint8, device="cuda")
        assert held[-1].item() == 1
    else:
        cuda.open()
        cuda.get("cuMemAlloc_v2", size)
    print(f"holding {size} bytes of {cuda.uuid()} through {library}", flush=True)
    while sys.argv[3:] and not os.path.exists(sys.argv[3]):
        time.sleep(0.05)


if __name__ == "__main__":
    main()
