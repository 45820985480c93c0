"""Llama-architecture models as transformers saves them, read as supernets of one tier."""

from collections.abc import Mapping
from typing import Any

from tierserve.errors import ModelError
from tierserve.model.config import COUNT, parse_spec
from tierserve.model.layout import Shape, Sources, matrix_shapes, tensor_shapes
from tierserve.model.spec import Spec

ARCHITECTURE = "LlamaForCausalLM"
SIZES = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "n_layers",
    "hidden_size": "base_width",
    "intermediate_size": "ffn_hidden",
    "num_attention_heads": "n_heads",
}
# Settings that change the logits, and the one value of each that we compute. Null means that value too.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
}
MODEL_NAMES = {
    "embed.weight": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "readout.weight": "lm_head.weight",
}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn.out": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w3": "mlp.up_proj",
    "mlp.w2": "mlp.down_proj",
}


def llama_spec(config: Mapping[str, Any]) -> Spec:
    """Refuses, by name, whatever would make us compute something other than transformers does."""
    kind = config.get("architectures") or config.get("model_type")
    if kind not in ([ARCHITECTURE], "llama"):
        name = ", ".join(map(str, kind)) if isinstance(kind, list) else kind or "that config.json leaves unnamed"
        raise ModelError(f"The architecture {name} is not supported: use {ARCHITECTURE} or a ShellElastic family.")
    if config.get("quantization_config"):
        raise ModelError("A 'quantization_config' is not supported: use the unquantized model with --dtype int8.")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if scaling != "default":
        raise ModelError(f"The rope scaling {scaling!r} is not supported: use a model with plain rotary positions.")
    settings = {**config, **rope}
    for key, value in FIXED.items():
        if settings.get(key) not in (None, value):
            raise ModelError(f"{key!r} = {settings[key]!r} is not supported: use a model in which it is {value!r}.")
    for key in SIZES:
        if not COUNT.holds(config.get(key)):
            raise ModelError(f"config.json must give {key!r} as {COUNT.wanted}, not {config.get(key)!r}.")
    return parse_spec(
        {
            "type": "llama",
            **{ours: config[theirs] for theirs, ours in SIZES.items()},
            "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            "n_kv_heads": config.get("num_key_value_heads"),
            "seq_len": config.get("max_position_embeddings"),
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope_theta": settings.get("rope_theta"),
            "tie_embeddings": config.get("tie_word_embeddings"),
        }
    )


def llama_sources(spec: Spec) -> Sources:
    shapes = tensor_shapes(spec)
    sources = {ours: {theirs: shapes[ours]} for ours, theirs in MODEL_NAMES.items() if ours in shapes}
    width, queries = matrix_shapes(spec, 1)["attn.out"]
    keys = spec.tiers[0].kv_heads * spec.head_dim
    projections: dict[str, Shape] = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
    for index in range(spec.n_layers):
        block, layer = f"blocks.{index}", f"model.layers.{index}"
        for ours, theirs in LAYER_NAMES.items():
            sources[f"{block}.{ours}.weight"] = {f"{layer}.{theirs}.weight": shapes[f"{block}.{ours}.weight"]}
        sources[f"{block}.attn.qkv.weight"] = {
            f"{layer}.self_attn.{part}_proj.weight": shape for part, shape in projections.items()
        }
    return sources
