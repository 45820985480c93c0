"""Qwen2 and 2.5, which have biases on queries, keys and values, and Qwen3, which normalises their heads instead."""

from typing import Any

from tierserve.model.config import NUMBER
from tierserve.model.formats.adapter import Adapter, Config, biases, setting, windows
from tierserve.model.formats.rope_settings import rotation

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FIXED = {"dual_chunk_attention_config": None}


def _positions(config: Config) -> dict[str, Any]:
    sliding = config.get("use_sliding_window") and config["sliding_window"]
    sizes = windows(config, lambda layer: sliding and layer >= setting(config, "max_window_layers", NUMBER))
    return rotation(config) | {"windows": sizes if sliding else []}


ADAPTERS = [
    Adapter(
        name="qwen2",
        classes=("Qwen2ForCausalLM",),
        defaults=DEFAULTS,
        fixed=FIXED,
        settings=lambda config: _positions(config) | {"biases": ["attn.qkv"]},
    ),
    Adapter(
        name="qwen3",
        classes=("Qwen3ForCausalLM",),
        defaults=DEFAULTS | {"head_dim": 128},
        fixed=FIXED,
        settings=lambda config: _positions(config) | {"biases": biases(config), "head_norms": True},
    ),
]
