"""Export the transformers that the benchmark runs, with PyTorch's answers: python models.py FOLDER [--small]."""

import runpy
import sys
from pathlib import Path

import torch

# Three layers of MiniLM's shape, and a vocabulary that brings the file to 32 MiB.
SERVED = {
    "vocab_size": 7457,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}


def main() -> None:
    folder = Path(sys.argv[1])
    small = "--small" in sys.argv
    examples = Path(__file__).resolve().parents[2] / "examples"
    embed = runpy.run_path(str(examples / "embed" / "export.py"))
    torch.set_grad_enabled(False)

    embed["export"](embed["random_bert"](embed["SMALL"], 0), folder / "bert.onnx")
    for seed in range(4 if small else 10):
        encoder = embed["random_bert"](embed["SMALL"] if small else SERVED, seed)
        embed["export"](encoder, folder / f"served{seed}.onnx")
        embed["write_references"](encoder, folder / f"served{seed}.json", (2, 4, 8, 12, 16))

    dtypes = ["float32", "float16"]
    sys.argv[1:] = [*(str(folder / f"{name}.onnx") for name in dtypes), "--references", "--dtype", *dtypes]
    runpy.run_path(str(examples / "generate" / "export.py"), run_name="__main__")


if __name__ == "__main__":
    main()
