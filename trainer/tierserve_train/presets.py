"""Named recipes: the paper's, small ones of matched sizes, and the bundled supernet's."""

from typing import Any

from tierserve.model.presets import PRESETS as PAPER_MODELS
from tierserve.model.spec import FIVE_TIER_NAMES
from tierserve_train.config import ConfigError
from tierserve_train.recipes import Table, merge

DEFAULT = "shell-demo"

_DEMO: Table = {
    "model": {
        "type": "shell",
        "vocab_size": 2048,
        "seq_len": 512,
        "n_layers": 6,
        "base_width": 32,
        "head_dim": 32,
        "ffn_hidden": 96,
        "supported": [4, 5, 6, 7, 8],
    },
    "data": {"batch_size": 8, "early_seq_len": 128, "valid_tokens": 2**15},
    "optim": {"lr": 0.003, "weight_decay": 0.2, "betas": [0.9, 0.98]},
    "schedule": {"steps": 2400, "warmup_steps": 100, "decay_start": 1400},
}

# For `--init-from` and `grow`, which bring their own model.
FINE_TUNE: Table = {"data": {"batch_size": 16}, "optim": {"lr": 0.0005}}
GROW: Table = {"data": {"batch_size": 16}, "objective": {"selection": "max"}}

_RANDOM_TIER = {"objective": {"selection": "random"}}


def _paper(steps: int, decay_start: int, batch_size: int) -> Table:
    return {
        "data": {"batch_size": batch_size},
        "schedule": {"steps": steps, "warmup_steps": 1000, "decay_start": decay_start},
        "system": {"checkpoint_every": 1000, "valid_every": 1000},
    }


def _optim(lr: float, weight_decay: float, beta: float, eps: float) -> Table:
    return {"optim": {"lr": lr, "weight_decay": weight_decay, "betas": [beta, beta], "eps": eps}}


# Per scale: its length, its optimizer, and the optimizer of its sampled standalone models.
_USUAL = (_optim(0.002, 0.01, 0.95, 1e-14), _optim(0.00447, 0.0224, 0.75, 4.47e-15))
_LARGEST = (_optim(0.00141, 0.00707, 0.975, 1.41e-14), _optim(0.00316, 0.0158, 0.875, 6.32e-15))
_SCALES = {
    "119m-285m": (_paper(25_000, 20_000, 128), *_USUAL),
    "375m-906m": (_paper(50_000, 40_000, 256), *_USUAL),
    "675m-1.69b": (_paper(100_000, 85_000, 256), *_LARGEST),
}


def _recipe(model: dict[str, Any], *rest: Table) -> Table:
    return merge({"model": model}, _RANDOM_TIER if model["type"] == "dense" else {}, *rest)


def _paper_presets() -> dict[str, Table]:
    presets = {"standalone-proxy": _recipe(PAPER_MODELS["standalone-proxy"], *_SCALES["119m-285m"][:2])}
    for scale, (length, optim, sampled_optim) in _SCALES.items():
        names = [name for name in PAPER_MODELS if scale in name]
        presets |= {name: _recipe(PAPER_MODELS[name], length, optim) for name in names}
        standalones = [name for name in names if name.startswith("standalone")]
        for k, name in enumerate(standalones, 1):
            share = {"objective": {"sampled": [k, len(standalones)]}}
            presets[f"sampled-{name}"] = _recipe(PAPER_MODELS[name], length, sampled_optim, share)
    return presets


def _small_presets() -> dict[str, Table]:
    """The paper's smallest scale at a quarter of the width and a sixteenth of the depth: minutes on two cores."""
    rest: Table = {
        "model": {"vocab_size": 768, "seq_len": 128, "n_layers": 2},
        "data": {"batch_size": 16, "valid_tokens": 2**16},
        "schedule": {"steps": 640, "warmup_steps": 32, "decay_start": 512},
        "system": {"checkpoint_every": 1000, "valid_every": 1000},
    }
    presets = {}
    for name, model in PAPER_MODELS.items():
        if "119m-285m" in name or name == "standalone-proxy":
            narrow = model | {key: model[key] // 4 for key in ("base_width", "head_dim", "ffn_hidden")}
            family = name.partition("-119m")[0]
            width = f"-d{narrow['base_width']}" if family == "standalone" else ""
            presets[f"{family}-small{width}"] = _recipe(narrow, rest)
    # The paper's StairFormer matches the others at its top tier only. Here its top five of nine match at all five.
    presets["stairformer-small"]["model"] |= {
        "base_width": 32,
        "head_dim": 32,
        "ffn_hidden": 20,
        "supported": list(range(1, 10)),
        "trained": list(range(5, 10)),
        "tier_names": dict(zip("56789", FIVE_TIER_NAMES, strict=True)),
    }
    return presets


PRESETS: dict[str, Table] = {DEFAULT: _DEMO, **_small_presets(), **_paper_presets()}


def preset(name: object) -> Table:
    if not isinstance(name, str) or name not in PRESETS:
        raise ConfigError(f"Unknown preset {name!r}: `tierserve-train presets` lists them.")
    return PRESETS[name]
