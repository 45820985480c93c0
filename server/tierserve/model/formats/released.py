"""The hub layout, in which the paper's MatFormer checkpoints were released.

The model card gives its tensor names and formulas, but not the keys of its `config.json`. So each value
comes from the tensors' shapes, a key that we know, or the paper's model of that shape, and is never guessed.
"""

from collections.abc import Mapping
from typing import Any

from tierserve.errors import ModelError
from tierserve.model.config import RULES, parse_spec, spec_json
from tierserve.model.presets import PRESETS
from tierserve.model.spec import Family, Spec
from tierserve.model.tensor_shapes import Shape, Sources, tensor_shapes

EMBEDDING, UP_PROJECTION = "embed_tokens.weight", "layers.0.mlp.up_proj.init"
KEYS_NOT_IN_SHAPES = ("head_dim", "ffn_hidden", "supported", "norm_eps", "seq_len")  # the tensors do not tell these
TRANSFORMERS_KEYS = {"rms_norm_eps": "norm_eps", "max_position_embeddings": "seq_len"}
MODEL_NAMES = {
    "embed.weight": EMBEDDING,
    "final_norm.weight": "norm.weight",
    "readout.weight": "lm_head.weight",
    "alpha": "lm_head.logit_scale",
}
LAYER_NAMES = {
    "attn_norm": ("attn_norm",),
    "ffn_norm": ("mlp_norm",),
    "attn.q_norm": ("attn.q_norm",),
    "attn.k_norm": ("attn.k_norm",),
    "attn.qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    "attn.gate": ("attn.gate_proj",),
    "attn.out": ("attn.o_proj",),
    "mlp.w1": ("mlp.gate_proj",),
    "mlp.w3": ("mlp.up_proj",),
    "mlp.w2": ("mlp.down_proj",),
}


def is_released(shapes: Mapping[str, Shape]) -> bool:
    return all(len(shapes.get(name, ())) == 2 for name in (EMBEDDING, UP_PROJECTION))


def released_spec(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Spec:
    (vocab_size, width), (ffn_width, _) = shapes[EMBEDDING], shapes[UP_PROJECTION]
    n_layers = sum(name.endswith(".mlp.up_proj.init") for name in shapes)
    known = {ours: config[theirs] for theirs, ours in TRANSFORMERS_KEYS.items() if config.get(theirs) is not None}
    known |= {key: value for key, value in config.items() if key in RULES and value is not None}
    if known.get("mode") == "full":
        raise ModelError("The hub layout is known for MatFormer only, not for 'mode': 'full': use the export format.")
    values = {"residual_scale": n_layers / 32} | _preset(width, ffn_width) | known  # the card has ρ = 1
    if missing := [key for key in KEYS_NOT_IN_SHAPES if key not in values]:
        raise ModelError(
            f"No model of the paper is a MatFormer of width {width} and FFN width {ffn_width}, and the tensors do not "
            f"tell its {', '.join(missing)}: add {'these keys' if len(missing) > 1 else 'that key'} to config.json."
        )
    measured = {"vocab_size": vocab_size, "n_layers": n_layers, "base_width": width}
    gated = "layers.0.attn.gate_proj.init" in shapes
    spec = parse_spec(values | measured | {"type": "dense", "mode": "ffn", "gated_attention": gated})
    if spec.ffn_hidden * spec.supported[-1] != ffn_width:
        raise ModelError(
            f"'ffn_hidden' ({spec.ffn_hidden}) times the last of 'supported' ({spec.supported[-1]}) must be the "
            f"tensors' FFN width, {ffn_width}: give both in config.json."
        )
    return spec


def released_sources(spec: Spec) -> Sources:
    sources: Sources = {}
    for ours, (rows, *columns) in tensor_shapes(spec).items():
        if ours in MODEL_NAMES:
            names = [MODEL_NAMES[ours]]
        else:
            _, index, *path, suffix = ours.split(".")
            names = [f"layers.{index}.{part}.{suffix.removeprefix('weight_')}" for part in LAYER_NAMES[".".join(path)]]
        sources[ours] = dict.fromkeys(names, (rows // len(names), *columns))
    return sources


def _preset(width: int, ffn_width: int) -> dict[str, Any]:
    for spec in map(parse_spec, PRESETS.values()):
        if (spec.family, spec.base_width, spec.tiers[-1].ffn_width) == (Family.MATFORMER, width, ffn_width):
            # The authors trained these on GPUs, where their rotary table is in bfloat16.
            return {key: spec_json(spec)[key] for key in KEYS_NOT_IN_SHAPES} | {"rope_rounding": "bfloat16"}
    return {}
