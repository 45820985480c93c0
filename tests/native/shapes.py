"""Small random models whose sizes fit no vector, panel or group."""

from dataclasses import replace
from functools import cache

import torch

from tierserve.model.config import parse_spec
from tierserve.model.synthetic import random_model

COMMON = {"vocab_size": 531, "n_layers": 2, "seq_len": 256, "residual_scale": 1 / 16}
EVERY_FEATURE = {
    "type": "llama",
    "n_kv_heads": 2,
    "biases": ["attn.qkv", "attn.out", "mlp.w1", "mlp.w3", "mlp.w2"],
    "activation": "gelu_tanh",
    "head_norms": True,
    "branch_norms": True,
    "embedding_scale": 1.7,
    "attention_scale": 0.11,
    "rotaries": [{"features": 6, "divisors": [1, 2, 3], "long_divisors": [4, 5, 6], "scale": 1.2}, {"features": 0}],
    "windows": [37, 5],
}
SHAPES = {
    "shell": {"base_width": 18, "head_dim": 6, "ffn_hidden": 21, "supported": [2, 3, 7]},
    "stairformer": {
        "base_width": 104,
        "head_dim": 104,
        "ffn_hidden": 59,
        "supported": [1, 2],
        "trunk_norm": "cumulative",
        "readout": "shared",
        "separate_terminal_norms": False,
        "norm": "layer",
    },
    "matformer": {
        "type": "dense",
        "mode": "ffn",
        "base_width": 40,
        "head_dim": 10,
        "ffn_hidden": 7,
        "supported": [1, 4, 11],
        "gated_attention": False,
    },
    "fully_elastic": {"type": "dense", "base_width": 28, "head_dim": 14, "ffn_hidden": 33, "supported": [1, 2, 5]},
    "llama": {
        "type": "llama",
        "n_layers": 3,  # so that int4 holds one layer's attention
        "base_width": 90,
        "head_dim": 34,
        "n_heads": 14,
        "n_kv_heads": 2,
        "ffn_hidden": 131,
        "tie_embeddings": True,
    },
    "every feature": EVERY_FEATURE | {"base_width": 90, "head_dim": 34, "n_heads": 6, "ffn_hidden": 131},
}
NESTED = ["shell", "stairformer"]


@cache
def odd_model(shape):
    model = random_model(parse_spec(COMMON | SHAPES[shape]))
    generator = torch.Generator().manual_seed(0)
    # Gains of one would hide a gain that is read from the wrong place.
    weights = {
        name: weight if weight.dim() > 1 else 0.5 + torch.rand(weight.shape, generator=generator)
        for name, weight in model.weights.items()
    }
    return replace(model, weights=weights)
