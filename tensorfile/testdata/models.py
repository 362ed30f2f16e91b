"""Write models in the forms they arrive in, and what their own libraries read from them.

Usage: python models.py FOLDER [--small]

With --small it writes only what is kept in models/: step-200 and v3.gguf, and files to discard.

expected.json has the form that variants.py writes. It adds "metadata", "quantized" (name to
type and shape) and "arrays". A name that starts with "id:" is in the cache at FOLDER/hub.
"""

import hashlib
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from typing import Any

ROOT = Path(sys.argv[1])
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(ROOT), HF_HUB_CACHE=str(ROOT / "hub"), GLOO_SOCKET_IFNAME="lo")

import gguf
import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import file_download
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import (
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

EXPECTED: dict[str, Any] = {}
RNG = np.random.default_rng(1)
RANKS = 4
SMALL = "--small" in sys.argv


def describe(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        data = value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b""
    else:
        dtype = value.dtype.name
        data = (value.astype(value.dtype.newbyteorder("<")) if value.dtype.byteorder == ">" else value).tobytes()
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "sha256": hashlib.sha256(data).hexdigest()}


def facts(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [describe(name, values[name]) for name in sorted(values)]


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        return {prefix[:-1]: value}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: leaf for key, item in items for name, leaf in flatten(item, f"{prefix}{key}.").items()}


def write_gguf(name: str, quantized: bool = True, alignment: int = 0, **options: Any) -> None:
    writer = gguf.GGUFWriter(ROOT / name, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_name("größe")
    for kind in ("uint8", "uint16", "uint32", "uint64"):
        getattr(writer, f"add_{kind}")(f"test.{kind}", 200)
        getattr(writer, f"add_{kind[1:]}")(f"test.{kind[1:]}", -100)
    writer.add_float32("test.float32", 0.25)
    writer.add_float64("test.float64", 1e-300)
    writer.add_bool("test.bool", True)
    writer.add_token_list(["<s>", 'a"b', "重み", "\n"])
    writer.add_token_scores([0.5, -1.0, 2.0, 0.0])
    for code in ("f4", "f2", "f8", "i1", "i2", "i4", "i8"):
        writer.add_tensor(f"plain.{code}", (RNG.random((2, 3, 5)) * 100).astype(code))
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items() if quantized else ():
        if block > 1 or kind == gguf.GGMLQuantizationType.BF16:
            writer.add_tensor(f"blk.{kind.value}.weight", RNG.integers(256, size=(3, 2 * size), dtype="u1"), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(name: str, paths: list[Path]) -> None:
    tensors, quantized, metadata = {}, {}, {}
    for path in paths:
        reader = gguf.GGUFReader(path)
        metadata |= {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.") and k != "split.no"}
        for t in reader.tensors:
            tensors[t.name] = t.data
            if t.tensor_type == gguf.GGMLQuantizationType.BF16:
                tensors[t.name] = t.data.view(ml_dtypes.bfloat16)
            elif t.data.dtype == np.uint8:
                quantized[t.name] = {"type": t.tensor_type.name, "shape": t.shape.tolist()[::-1]}
    EXPECTED[name] = {"tensors": facts(tensors), "quantized": quantized, "metadata": metadata}


def ggufs() -> None:
    write_gguf("v3.gguf")
    write_gguf("aligned.gguf", alignment=128)
    write_gguf("big-endian.gguf", quantized=False, endianess=gguf.GGUFEndian.BIG)
    data = (ROOT / "v3.gguf").read_bytes()
    (ROOT / "v2.gguf").write_bytes(data[:4] + b"\2" + data[5:])  # version 3 only added the other byte order
    for name in ("v3.gguf", "v2.gguf", "aligned.gguf", "big-endian.gguf"):
        read_gguf(name, [ROOT / name])
    (ROOT / "split").mkdir()
    write_gguf("split/model.gguf", split_max_tensors=12, small_first_shard=True)
    parts = sorted((ROOT / "split").iterdir())
    for name in ("split", f"split/{parts[0].name}", f"split/{parts[2].name}"):
        read_gguf(name, parts)


def cache(repo: str, revision: str, commit: str, source: Path) -> None:
    """Put a folder into the cache with the functions that huggingface_hub's downloads use."""
    folder = ROOT / "hub" / file_download.repo_folder_name(repo_id=repo, repo_type="model")
    for path in (p for p in source.rglob("*") if p.is_file()):
        blob = folder / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        pointer = Path(file_download._get_pointer_path(str(folder), commit, str(path.relative_to(source))))
        for parent in (blob.parent, pointer.parent):
            parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(path.read_bytes())
        file_download._create_symlink(str(blob), str(pointer), new_blob=True)
    file_download._cache_commit_hash_for_specific_revision(str(folder), revision, commit)


def hub() -> None:
    revisions = {"main": "a" * 40, "v1.0": "b" * 40, "refs/pr/7": "c" * 40}
    for revision, commit in revisions.items():
        (ROOT / commit).mkdir()
        weights = {f"layers.{i}.weight": torch.randn(4, 8) for i in range(3)}
        huggingface_hub.save_torch_state_dict(weights, ROOT / commit, max_shard_size=200)
        cache("org/Tiny-1.5B", revision, commit, ROOT / commit)
    cache("gpt2", "main", "a" * 40, ROOT / ("b" * 40))
    assert not huggingface_hub.scan_cache_dir().warnings
    for name in ["gpt2", "org/Tiny-1.5B", *(f"org/Tiny-1.5B@{r}" for r in [*revisions, "b" * 40])]:
        repo, _, revision = name.partition("@")
        snapshot = Path(huggingface_hub.snapshot_download(repo, revision=revision or None, local_files_only=True))
        weights = {k: t for p in snapshot.glob("*.safetensors") for k, t in safetensors.torch.load_file(p).items()}
        EXPECTED[f"id:{name}"] = {"tensors": facts(weights)}
    EXPECTED["hub/models--org--Tiny-1.5B"] = EXPECTED["id:org/Tiny-1.5B"]


def pipelines() -> None:
    import diffusers

    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **blocks)
    vqvae = diffusers.VQModel(**blocks)
    pipeline = diffusers.LDMPipeline(vqvae=vqvae, unet=unet, scheduler=diffusers.DDIMScheduler())
    expected = {"tensors": facts(flatten({"unet": unet.state_dict(), "vqvae": vqvae.state_dict()}))}
    ways: dict[str, dict[str, Any]] = {
        "pipeline": {},
        "pipeline-bin": {"safe_serialization": False},
        "pipeline-variant": {"variant": "fp16", "max_shard_size": "30KB"},
    }
    for name, options in ways.items():
        pipeline.save_pretrained(ROOT / name, **options)
        EXPECTED[name] = expected
    pipeline.to(torch.float16).save_pretrained(ROOT / "pipeline", variant="fp16")  # the plain weights are preferred
    cache("org/pipeline", "main", "d" * 40, ROOT / "pipeline")
    EXPECTED["id:org/pipeline"] = EXPECTED["pipeline/model_index.json"] = expected


def save_rank(rank: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{ROOT.absolute()}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(2)
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))

    def spread(tensor: torch.Tensor, *placements: Any) -> torch.Tensor:
        return distribute_tensor(tensor, line if len(placements) == 1 else grid, placements, src_data_rank=None)

    model = {
        "rows": spread(torch.randn(10, 6), Shard(0)),
        "columns": spread(torch.randn(6, 10).bfloat16(), Shard(1)),
        "middle": spread(torch.randn(3, 9, 5), Shard(1)),
        "single_columns": spread(torch.arange(20).reshape(5, 4), Shard(1)),
        "fewer_rows_than_ranks": spread(torch.randn(2, 3), Shard(0)),
        "grid": spread(torch.randn(7, 9).half(), Shard(0), Shard(1)),
        "half_replicated": spread(torch.randn(4, 3, 6), Replicate(), Shard(2)),
        "replicated": torch.randn(3, 3),
        "transposed": torch.randn(3, 5).T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "mask": torch.rand(5) > 0.5,
    }
    if SMALL:
        model = {name: model[name] for name in ("rows", "columns")}
    else:
        model["large"] = spread(torch.randn(1100, 1300), Shard(1))
        model["large_rows"] = spread(torch.randn(3000, 701), Shard(0))
    state = {"model": model, "optimizer": {"step": 200, "moments": [spread(torch.randn(8), Shard(0))]}, "counts": np.arange(5)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(ROOT / "step-200", thread_count=1 if SMALL else 2))
    dist.barrier()
    dist.destroy_process_group()


def distributed() -> None:
    ranks = [multiprocessing.get_context("fork").Process(target=save_rank, args=(r,)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    dcp_to_torch_save(ROOT / "step-200", ROOT / "joined.pt")
    values = flatten(torch.load(ROOT / "joined.pt", weights_only=False))
    arrays = {"counts": values.pop("counts")}
    EXPECTED["step-200"] = EXPECTED["step-200/.metadata"] = {"tensors": facts(values), "arrays": facts(arrays)}
    EXPECTED["step-200/__0_0.distcp"] = {"error": "name its folder"}


def arrays_in_checkpoints() -> None:
    arrays = {
        "mean": RNG.random(3, dtype="f4"),
        "sizes": [RNG.random(n) for n in (20, 200, 3000, 4096, 50_000)],
        "fortran": np.asfortranarray(RNG.random((70, 90))),
        "permuted": RNG.random((2, 3, 4)).transpose(1, 2, 0),
        "strided": np.arange(100)[::7],
        "big_endian": np.arange(9000).astype(">i4"),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 2), "i2"),
        "flags": np.array([True, False]),
        "jax": np.arange(5).astype(ml_dtypes.bfloat16),
        "log": [*range(3000), {"row": np.ones(2)}],
    }
    w = torch.randn(2)
    for protocol in range(1, 6):
        for legacy in (False, True):
            name = f"arrays-{protocol}{'-legacy' * legacy}.pt"
            value = {"w": w, "words": np.array(["a"]), "loss": np.float64(1), **arrays}
            torch.save(value, ROOT / name, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
            EXPECTED[name] = {"tensors": facts({"w": w}), "arrays": facts(flatten(arrays))}


def untyped() -> None:
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        array = RNG.random((3, 4)).astype(getattr(ml_dtypes, name))
        np.save(ROOT / f"{name}.npy", array)
        EXPECTED[f"{name}.npy"] = {"stored": name, "tensors": facts({"": array})}
    packed = RNG.integers(256, size=(3, 4), dtype="u1")
    torch.save(torch.from_numpy(packed).view(torch.float4_e2m1fn_x2), ROOT / "float4.pt")
    halves = np.stack([packed & 15, packed >> 4], axis=-1).reshape(3, 8).view(ml_dtypes.float4_e2m1fn)
    EXPECTED["float4.pt"] = {"dtype": "float32", "tensors": facts({"": halves.astype("f4")})}


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(1)
    for write in (distributed, ggufs) if SMALL else (distributed, ggufs, hub, pipelines, arrays_in_checkpoints, untyped):
        write()
    (ROOT / "expected.json").write_text(json.dumps(EXPECTED))


if __name__ == "__main__":
    main()
