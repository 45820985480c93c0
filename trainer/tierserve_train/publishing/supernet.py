"""A supernet for transformers: tierserve's own files, with a config.json and the code that reads it."""

from dataclasses import astuple
from importlib.resources import files
from pathlib import Path
from typing import Any

from tierserve.model.spec import Family, Spec, Tier
from tierserve.model.tensor_shapes import tensor_shapes

MODULE = "modeling_supernet"
CODE_FILE = f"{MODULE}.py"


def write_code(folder: Path) -> None:
    (folder / CODE_FILE).write_bytes((files(__package__) / CODE_FILE).read_bytes())


def supernet_config(spec: Spec) -> dict[str, Any]:
    shapes, first = tensor_shapes(spec), "blocks.0."
    return {
        "model_type": "tierserve_supernet",
        "architectures": ["SupernetForCausalLM"],
        "auto_map": {"AutoConfig": f"{MODULE}.SupernetConfig", "AutoModelForCausalLM": f"{MODULE}.SupernetForCausalLM"},
        # transformers computes in this type unless told otherwise, and only float32 gives our log-probabilities.
        "dtype": "float32",
        "tie_word_embeddings": False,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.seq_len,
        "num_hidden_layers": spec.n_layers,
        "head_dim": spec.head_dim,
        "gated_attention": spec.gated_attention,
        "norm": spec.norm,
        "norm_eps": spec.norm_eps,
        "rotary_base": spec.rope_theta,
        "rotary_rounding": spec.rope_rounding,
        "attention_branch_scale": spec.branch_scale,
        "ffn_branch_scale": spec.branch_scale / spec.ffn_expansion,
        "tiers": [_tier(spec, tier) for tier in spec.tiers],
        "shapes": {name: shape for name, shape in shapes.items() if not name.startswith("blocks.")},
        "layer_shapes": {name.removeprefix(first): shape for name, shape in shapes.items() if name.startswith(first)},
    }


def _tier(spec: Spec, tier: Tier) -> dict[str, Any]:
    """The fields of the module's `Tier`."""
    size, shapes, shell = tier.size, tensor_shapes(spec), spec.type == "shell"
    position, iota = spec.supported.index(size), spec.iota(spec.units(size))
    gain, readout = f"final_norms.{size}.weight", f"readouts.{size}.weight"
    alpha, alpha_index = spec.alpha, None
    if alpha == "learnable":
        alpha, alpha_index = 1.0, 0 if spec.family is Family.MATFORMER else position
    return {
        "name": tier.name,
        "width": tier.width,
        "ffn_width": tier.ffn_width,
        "block_rows": position + 1 if shell else 0,
        "qkv_run": spec.base_width if shell else tier.width,
        "iota": iota,
        "ffn_iota": spec.iota(size),
        "trunk_spans": list(map(astuple, spec.trunk_spans(size))),
        "terminal_spans": list(map(astuple, spec.terminal_spans(size))),
        "terminal_gain": gain if gain in shapes else "final_norm.weight",
        "readout": readout if readout in shapes else "readout.weight",
        "readout_iota": iota if "readout_delta" in shapes else 0,
        "alpha_index": alpha_index,
        "logit_scale": alpha / (iota * spec.width_multiplier) if spec.readout_scaling == "multiplier" else alpha,
    }
