"""Phi-3, Phi-3.5 and Phi-4: fused matrices, LongRoPE, and in Phi-4-mini a head that rotates only in part."""

from typing import Any

from tierserve.model.formats.adapter import Adapter, Config, windows
from tierserve.model.formats.rope_settings import rope_parameters, rotation


def _settings(config: Config) -> dict[str, Any]:
    rope = rope_parameters(config)
    if rope["rope_type"] in ("su", "yarn"):  # the first releases' names for LongRoPE
        rope["rope_type"] = "longrope"
    sizes = windows(config, lambda layer: config.get("sliding_window"))
    return rotation(config, rope, may_be_partial=True) | {"windows": sizes}


ADAPTERS = [
    Adapter(
        name="phi3",
        classes=("Phi3ForCausalLM",),
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        settings=_settings,
        layer_names={
            "attn.qkv": ("self_attn.qkv_proj",),
            "mlp.w1": ("mlp.gate_up_proj",),
            "mlp.w3": ("mlp.gate_up_proj",),
        },
    )
]
