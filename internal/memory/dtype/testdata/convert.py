"""Convert each file DIR/NAME.in with PyTorch: convert.py DIR TARGET...

NAME is the dtype of the file's raw elements. The results go to DIR/NAME.TARGET.
Prints the size of every dtype as JSON.
"""

import json
import sys
from pathlib import Path

import torch


def save(tensor: torch.Tensor, path: Path) -> None:
    path.write_bytes(tensor.view(torch.uint8).numpy().tobytes())


def main() -> None:
    torch.set_num_threads(1)
    for path in Path(sys.argv[1]).glob("*.in"):
        source = torch.frombuffer(
            bytearray(path.read_bytes()), dtype=getattr(torch, path.stem)
        )
        for target in sys.argv[2:]:
            save(source.to(getattr(torch, target)), path.with_suffix("." + target))
    dtypes = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
    print(
        json.dumps(
            {str(dtype).removeprefix("torch."): dtype.itemsize for dtype in dtypes}
        )
    )


if __name__ == "__main__":
    main()
