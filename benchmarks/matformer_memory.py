"""Peak memory when serving a random file with the names and shapes of the paper's released MatFormer.

The file takes 6.89 GB in a temporary folder, which is deleted afterwards. Its config.json is empty and it has
no tokenizer, so the server must know it by shape and download GPT-NeoX's.
"""

import argparse
import asyncio
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.figures import Figure, table
from benchmarks.harness import machine, serve
from tierserve.bench.client import Target
from tierserve.bench.load import replay
from tierserve.bench.workload import Call
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.formats.export import write_tensors
from tierserve.model.formats.released import released_sources
from tierserve.model.model import LazyWeights, Model
from tierserve.model.presets import PRESETS
from tierserve.model.synthetic import random_model
from tierserve.model.tensor_shapes import Shape

KV_CACHE_MB = 512
ALLOWANCE = 1.5e9  # bytes, beyond the served weights


def write_released(model: Model, folder: Path) -> None:
    shapes: dict[str, Shape] = {}
    readers = {}
    for name, parts in released_sources(model.spec).items():
        shapes |= parts
        for index, part in enumerate(parts):
            readers[part] = partial(_share, model, name, index, len(parts))
    write_tensors(folder / "model.safetensors", shapes, LazyWeights(readers), torch.float32)
    (folder / "config.json").write_text("{}")


def _share(model: Model, name: str, index: int, count: int) -> torch.Tensor:
    return model.weights[name].chunk(count)[index]


def served_bytes(model: Model) -> int:
    """The embedding and every block in bfloat16: init and delta merged, and a down projection for each tier."""
    network, spec = describe(model), model.spec
    matrices = [network.readout, *(m for layer in network.layers for m in (layer.qkv, layer.out, layer.up, layer.down))]
    entries = sum((block.stop - block.start) * block.inputs for matrix in matrices for block in matrix.blocks)
    return 2 * (entries + spec.vocab_size * spec.base_width)


def workload(model: Model) -> list[Call]:
    """Every tier at once, then prompts enough to write every page of the pool. A token's KV is the same at any tier."""
    spec = model.spec
    pool_tokens = KV_CACHE_MB * 2**20 // (2 * spec.kv_values(spec.tiers[0]))
    every_tier = [Call(0.0, 32, 8, {"tier": tier.name}) for tier in spec.tiers]
    return every_tier + [Call(0.0, 508, 4, {"tier": "low"})] * (pool_tokens // 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    matformers = [name for name in PRESETS if name.startswith("matformer")]
    parser.add_argument("--preset", choices=matformers, default="matformer-375m-906m")
    parser.add_argument("--scratch", type=Path, help="where to put the file (default: the system's temporary folder)")
    args = parser.parse_args()
    model = random_model(parse_spec(PRESETS[args.preset]))
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        write_released(model, Path(scratch))
        file_bytes = Path(scratch, "model.safetensors").stat().st_size
        with serve(scratch, "--device", "cpu", "--dtype", "bfloat16", "--kv-cache-mb", KV_CACHE_MB, timeout=900) as s:
            loaded = s.peak_memory()
            results = asyncio.run(replay(Target(s.url, stream=False), workload(model)))
            if errors := [result.error for result in results if result.status != "ok"]:
                sys.exit(f"A request failed: {errors[0]}\n{s.log.read_text()[-4000:]}")
            peak, info = s.peak_memory(), next(name for name in s.metrics() if name.startswith("tierserve_info"))
    served = served_bytes(model)
    sizes = {"File": file_bytes, "Served weights": served, "Peak when ready": loaded}
    figures = [Figure(name, size / 1e9, form="{:.2f} GB") for name, size in sizes.items()]
    most = Figure(
        "Peak of all the server's processes", peak / 1e9, at_most=(served + ALLOWANCE) / 1e9, form="{:.2f} GB"
    )
    print(f"{info}\n{machine()}\n\n{table([*figures, most, Figure('Start-up', s.startup, form='{:.0f} s')])}")
    sys.exit(not most.met)


if __name__ == "__main__":
    main()
