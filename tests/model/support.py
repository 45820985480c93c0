"""Small models, and their logits as a back end computes them from the block description."""

import json
import shutil

import torch

from tests.backends.contract import GOLDEN, build
from tierserve.backends.native.backend import NativeBackend
from tierserve.backends.torch_backend import TorchBackend
from tierserve.model.config import parse_spec
from tierserve.model.model import Model
from tierserve.model.synthetic import stand_in_vocabulary
from tierserve.model.tensor_shapes import tensor_shapes

BACKENDS = (TorchBackend, NativeBackend)
IDS = [(7 * position + 3) % 61 for position in range(19)]
SMALL = {"vocab_size": 64, "seq_len": 64, "n_layers": 2, "base_width": 8, "head_dim": 4, "ffn_hidden": 12}
SMALL |= {"supported": [2, 3, 5], "residual_scale": 0.05, "proxy_width": 4}
STAIRFORMER = {"trunk_norm": "cumulative", "readout": "shared", "separate_terminal_norms": False}
FAMILIES = {
    "shell": {},
    "stairformer": STAIRFORMER | {"supported": [1, 2, 3]},
    "matformer": {"type": "dense", "mode": "ffn"},
    "fully-elastic": {"type": "dense", "mode": "full"},
    "standalone": {"supported": [1], "alpha": 1.0},
}
COMMON_OPTIONS = [
    {},
    {"gated_attention": False},
    {"norm": "layer"},
    {"norm_eps": 0.3},
    {"residual_scale": 0.11},
    {"parameterization": "sp"},
    {"ffn_expansion": 3},
    {"internal_scaling": False},
    {"alpha": 0.7},
    {"readout_scaling": "multiplier"},
    {"readout_scaling": "multiplier", "width_multiplier": 0.6, "internal_scaling": False},
]
TRAINED_SUBSETS = [{"supported": [1, 3, 4, 6], "trained": trained} for trained in ([3], [6], [1, 4], [3, 6])]
SHELL_OPTIONS = [
    {"trunk_norm": "block"},
    {"trunk_norm": "cumulative", "supported": [2, 3, 5], "norm": "layer"},
    {"trunk_norm": "block", "terminal_norm": "trunk"},
    {"terminal_norm": "trunk"},
    {"separate_terminal_norms": False},
    {"readout": "shared"},
    {"readout": "shared", "readout_scaling": "multiplier"},
    {"width_router": True, "width_router_hidden": 4},
]
VARIANTS = {
    f"{family}:{','.join(f'{key}={value}' for key, value in option.items())}": SMALL | config | option
    for family, config in FAMILIES.items()
    for option in COMMON_OPTIONS + TRAINED_SUBSETS * (family != "standalone") + SHELL_OPTIONS * (family == "shell")
}


def noisy_model(config):
    """Every tensor, gains and alpha included, is far from its initial value, so a wrong formula shows."""
    spec, generator = parse_spec(config), torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in tensor_shapes(spec).items()}
    weights = {name: 1 + x / 4 if x.dim() == 1 else x / x.shape[1] ** 0.5 for name, x in noise.items()}
    return Model("noisy", spec, weights, stand_in_vocabulary(spec.vocab_size))


def served_logits(model, ids=IDS, backend=TorchBackend):
    """By tier name, from one step that all the tiers share."""
    return build(backend, model).step([(tier.name, tier.index, 0, ids) for tier in model.spec.tiers])


def copy_golden(case, folder):
    folder = folder / case
    folder.mkdir()
    for name in ("model.json", "config.json", "model.safetensors", "tokenizer.json"):
        if (GOLDEN / case / name).exists():
            shutil.copyfile(GOLDEN / case / name, folder / name)
    return folder


def edit_json(path, **changes):
    """A change to None removes the key."""
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
