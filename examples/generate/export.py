"""Export a causal language model with a KV cache to ONNX, for the generation example.

    python export.py model.onnx                      a small Llama with seeded random weights
    python export.py model.onnx --model FOLDER       a real one, saved by transformers
    python export.py a.onnx b.onnx --dtype float32 float16

The inputs and outputs have the names that Hugging Face's Optimum gives them.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

SMALL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 256,  # so that the cache soon outweighs the weights, as in real use
    "initializer_range": 0.1,  # with the usual 0.02, a random model soon repeats one token
    "eos_token_id": None,
}


class Decoder(torch.nn.Module):
    """Takes and returns plain tensors, as the exporter needs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache: Any = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
        ).logits
        return (logits, *(t for layer in cache.layers for t in (layer.keys, layer.values)))


def export(model: Any, path: Path) -> None:
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    new, old = 3, 2
    example = (
        torch.ones(1, new, dtype=torch.int64),
        torch.ones(1, old + new, dtype=torch.int64),
        torch.arange(old, old + new)[None],
        *(torch.zeros(1, heads, old, width, dtype=model.dtype) for _ in parts),
    )
    inputs = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
    inputs |= {f"past_key_values.{part}": {2: "old"} for part in parts}
    outputs = {"logits": {1: "new"}} | {f"present.{part}": {2: "all"} for part in parts}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Decoder(model).eval(),
            example,
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=17,
            dynamo=False,
        )


def write_references(model: Any, path: Path) -> None:
    """Record what transformers.generate makes of eight prompts.

    A random model often gives its two best tokens logits within rounding of each other, and then
    no two implementations need agree. So of several random prompts of each length, this takes
    the one whose closest call is the clearest.
    """
    generator = torch.Generator().manual_seed(1)
    cases = []
    for length in (1, 2, 5, 9, 17, 33, 64, 100):
        prompts = torch.randint(3, 500, (12, length), generator=generator)
        result = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=24,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, second = torch.stack(result.logits, dim=1).topk(2).values.unbind(dim=-1)
        ids = result.sequences[(best - second).amin(dim=1).argmax()].tolist()
        cases.append({"prompt": ids[:length], "tokens": ids[length:]})
    path.write_text(json.dumps(cases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float16"], default=["float32"], help="one for each output")
    parser.add_argument("--model", help="a folder or name that transformers can load")
    parser.add_argument("--references", action="store_true", help="also write transformers' answers beside each, as JSON")
    args = parser.parse_args()
    if len(args.dtype) != len(args.outputs):
        parser.error("give one --dtype for each output")

    torch.set_grad_enabled(False)
    loader: Any = AutoModelForCausalLM
    for output, name in zip(args.outputs, args.dtype):
        torch.manual_seed(0)
        options = {"attn_implementation": "eager", "dtype": getattr(torch, name)}
        if args.model:
            model = loader.from_pretrained(args.model, **options)
        else:
            model = loader.from_config(LlamaConfig.from_dict(SMALL), **options)
        export(model.eval(), output)
        if args.references:
            write_references(model, output.with_suffix(".json"))


if __name__ == "__main__":
    main()
