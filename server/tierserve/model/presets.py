"""The `model.json` of every model in the paper, named FAMILY-SCALE after its lowest and top tiers' parameters."""

from typing import Any

_SHELL = {"type": "shell", "head_dim": 128, "supported": [4, 5, 6, 7, 8]}
_STAIRFORMER = {"type": "shell", "trunk_norm": "cumulative", "readout": "shared", "separate_terminal_norms": False}
_MATFORMER = {"type": "dense", "mode": "ffn", "head_dim": 128}
_FULLY_ELASTIC = {"type": "dense", "mode": "full", "base_width": 64, "head_dim": 64}
_STANDALONE = {"type": "shell", "supported": [1], "alpha": 1.0}

_SUPERNETS: dict[str, dict[str, Any]] = {
    "shell-119m-285m": _SHELL | {"base_width": 128, "ffn_hidden": 128},
    "shell-375m-906m": _SHELL | {"base_width": 256, "ffn_hidden": 256},
    "shell-675m-1.69b": _SHELL | {"base_width": 256, "ffn_hidden": 1024},
    "stairformer-119m-285m": _STAIRFORMER
    | {"base_width": 208, "ffn_hidden": 236, "head_dim": 104, "supported": [1, 2, 3, 4, 5]},
    "matformer-119m-285m": _MATFORMER | {"base_width": 512, "ffn_hidden": 128, "supported": [4, 9, 15, 22, 30]},
    "matformer-375m-906m": _MATFORMER | {"base_width": 1024, "ffn_hidden": 128, "supported": [8, 17, 27, 38, 51]},
    "matformer-675m-1.69b": _MATFORMER | {"base_width": 1024, "ffn_hidden": 256, "supported": [16, 24, 34, 45, 57]},
    "fully-elastic-119m-285m": _FULLY_ELASTIC | {"ffn_hidden": 256, "supported": [6, 7, 8, 9, 10]},
    "fully-elastic-375m-906m": _FULLY_ELASTIC | {"ffn_hidden": 176, "supported": [13, 15, 17, 19, 21]},
    "fully-elastic-675m-1.69b": _FULLY_ELASTIC | {"ffn_hidden": 464, "supported": [13, 15, 17, 19, 21]},
}

# Each scale has five standalone models, shaped like the tiers of its fully elastic supernet.
_STANDALONES: dict[str, dict[str, Any]] = {
    f"{name.replace('fully-elastic', 'standalone')}-d{64 * size}": _STANDALONE
    | {"base_width": 64 * size, "head_dim": 64, "ffn_hidden": size * config["ffn_hidden"]}
    for name, config in _SUPERNETS.items()
    if name.startswith("fully-elastic")
    for size in config["supported"]
}

PRESETS: dict[str, dict[str, Any]] = {
    **_SUPERNETS,
    **_STANDALONES,
    "standalone-proxy": _STANDALONE | {"base_width": 128, "head_dim": 128, "ffn_hidden": 128},
}
