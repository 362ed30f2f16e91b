"""Export a BERT-style transformer from PyTorch to ONNX, for the embedding server.

    python export.py a.onnx b.onnx               small BERTs with seeded random weights
    python export.py model.onnx --model FOLDER   a real one, saved by transformers
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
from transformers import AutoModel, BertConfig

SMALL = {
    "vocab_size": 8192,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}


class Encoder(torch.nn.Module):
    """Takes and returns plain tensors, as the exporter needs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return states


def write_references(encoder: Encoder, path: Path, lengths: tuple[int, ...]) -> None:
    """Record PyTorch's embeddings of some token lists, each run alone and unpadded."""
    cases = []
    for length in lengths:
        ids = torch.randint(1, 1000, (1, length))
        mean = encoder(ids, torch.ones_like(ids))[0].mean(dim=0)
        cases.append({"tokens": ids[0].tolist(), "embedding": (mean / mean.norm()).tolist()})
    path.write_text(json.dumps(cases))


def random_bert(config: dict[str, int], seed: int) -> Encoder:
    torch.manual_seed(seed)
    model = AutoModel.from_config(BertConfig.from_dict(config), attn_implementation="eager")  # type: ignore[no-untyped-call]
    return Encoder(model).eval()


def export(encoder: Encoder, path: Path) -> None:
    # The example has padding, or tracing would leave the mask out.
    ids = torch.ones(2, 8, dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[1, 5:] = 0
    names = ["input_ids", "attention_mask", "last_hidden_state"]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            (ids, mask),
            path,
            input_names=names[:2],
            output_names=names[2:],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=17,
            dynamo=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--model", help="a folder or name that transformers can load")
    parser.add_argument("--references", action="store_true", help="also write PyTorch's answers beside each, as JSON")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    for seed, output in enumerate(args.outputs):
        if args.model:
            encoder = Encoder(AutoModel.from_pretrained(args.model, attn_implementation="eager", dtype=torch.float32)).eval()
        else:
            encoder = random_bert(SMALL, seed)
        export(encoder, output)
        if args.references:
            write_references(encoder, output.with_suffix(".json"), (1, 5, 33, 200))


if __name__ == "__main__":
    main()
