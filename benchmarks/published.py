"""The smallest published shape of each architecture, from its config.json, and a folder of random weights in it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tierserve.model.architectures import find_adapter
from tierserve.model.formats.checkpoint import locate
from tierserve.model.formats.export import write_tensors
from tierserve.model.model import LazyWeights
from tierserve.model.synthetic import random_model

KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
    "rope_theta",
)


def _config(*values: object, **more: object) -> dict[str, Any]:
    return dict(zip(KEYS, values, strict=True)) | {"tie_word_embeddings": True} | more


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA = {"head_dim": 256, "sliding_window": 512}
PHI = {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262_144,
    # Stand-ins for the published factors, which change no cost.
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": list(range(1, 49))},
}
MISTRAL = {"sliding_window": 4096, "tie_word_embeddings": False}
CONFIGS = {
    "SmolLM2-1.7B": _config("llama", 24, 2048, 8192, 32, 32, 49_152, 8192, 130_000),
    "Qwen3-0.6B": _config("qwen3", 28, 1024, 3072, 16, 8, 151_936, 40_960, 1e6, head_dim=128),
    "Llama-3.2-1B": _config("llama", 16, 2048, 8192, 32, 8, 128_256, 131_072, 5e5, rope_scaling=LLAMA3),
    "Gemma-3-1B": _config("gemma3_text", 26, 1152, 6912, 4, 1, 262_144, 32_768, 1e6, **GEMMA),
    "Gemma-3-270M": _config("gemma3_text", 18, 640, 2048, 4, 1, 262_144, 32_768, 1e6, **GEMMA),
    "Qwen2.5-0.5B": _config("qwen2", 24, 896, 4864, 14, 2, 151_936, 32_768, 1e6),
    "SmolLM3-3B": _config("smollm3", 36, 2048, 11_008, 16, 4, 128_256, 65_536, 5e6),
    "Phi-4-mini": _config("phi3", 32, 3072, 8192, 24, 8, 200_064, 131_072, 1e4, **PHI),
    "Mistral-7B": _config("mistral", 32, 4096, 14_336, 32, 8, 32_000, 32_768, 1e4, **MISTRAL),
}


def write_published(name: str, folder: Path) -> None:
    """In bfloat16 and under the publisher's tensor names, with a stand-in tokenizer of the full size."""
    adapter = find_adapter(config := CONFIGS[name])
    model = random_model(adapter.spec(config))
    parts, shapes = locate(sources := adapter.sources(model.spec))

    def stored(tensor: str) -> torch.Tensor:
        pieces = []
        for ours in (ours for ours in parts if tensor in sources[ours]):
            counts = [rows for rows, *_ in sources[ours].values()]
            pieces.append(model.weights[ours].split(counts)[list(sources[ours]).index(tensor)])
        return torch.cat(pieces)

    folder.mkdir(exist_ok=True)
    readers = LazyWeights({tensor: partial(stored, tensor) for tensor in shapes})
    write_tensors(folder / "model.safetensors", shapes, readers, torch.bfloat16)
    model.vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
