"""From the rotary settings of config.json, in the old spelling or the new, to the keys of model.json.

Every way of stretching the context divides each pair's frequency by a number, and may scale the cosines and sines.
"""

from collections.abc import Callable
from math import ceil, floor, log, pi, sqrt
from typing import Any

from tierserve.errors import ModelError
from tierserve.model.config import COUNT, POSITIVE, Rule
from tierserve.model.formats.adapter import Config, setting

Keys = dict[str, Any]
ORIGINAL = "original_max_position_embeddings"
OBJECT = Rule("an object", lambda value: isinstance(value, dict))
ABOVE_ONE = Rule("a number above 1", lambda value: POSITIVE.holds(value) and value > 1)


def rope_parameters(config: Config) -> Keys:
    """In the new spelling. Its `rope_type` and `rope_theta` are always there."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = setting(config, key, OBJECT) if config.get(key) else {}
    if nested := [name for name, value in given.items() if isinstance(value, dict)]:
        raise ModelError(f"Rotary settings for {', '.join(nested)} are not supported here: all layers must share one.")
    usual = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta") or 10_000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        ORIGINAL: config["max_position_embeddings"],
    }
    outside = {ORIGINAL: config[ORIGINAL]} if config.get(ORIGINAL) else {}  # wins, as it does in transformers
    return usual | {name: value for name, value in given.items() if value is not None} | outside


def rotation(config: Config, rope: Keys | None = None, *, may_be_partial: bool = False) -> Keys:
    """The keys for a model whose layers all rotate alike."""
    rope = rope or rope_parameters(config)
    if (kind := str(rope["rope_type"])) not in SCALINGS:
        raise ModelError(f"The rotary type {kind!r} is not supported: use a model with {', '.join(SCALINGS)}.")
    share = setting(rope, "partial_rotary_factor", POSITIVE)
    if share != 1 and not may_be_partial:
        raise ModelError(f"'partial_rotary_factor' = {share!r} is not supported here: use a model in which it is 1.")
    theta, features = setting(rope, "rope_theta", ABOVE_ONE), int(config["head_dim"] * share)
    context, original = config["max_position_embeddings"], setting(rope, ORIGINAL, COUNT)
    turns = [original * theta ** (-pair / features) / (2 * pi) for pair in range(0, features, 2)]
    scaling = SCALINGS[kind]({"factor": context / original} | rope if kind in ("yarn", "longrope") else rope, turns)
    keys: Keys = {"rotaries": [{"theta": theta, "features": features} | scaling]}
    if kind == "yarn":  # Qwen's instructions add the factor, and leave max_position_embeddings as it was
        keys["seq_len"] = max(context, int(original * rope.get("factor", 1)))
    if kind == "longrope" and original < context:
        keys["short_context"] = original
    return keys


# Each scaling function takes the settings, and how often each pair turns within the original context.


def _linear(rope: Keys, turns: list[float]) -> Keys:
    return {"divisors": [setting(rope, "factor", POSITIVE)] * len(turns)}


def _llama3(rope: Keys, turns: list[float]) -> Keys:
    low, high = (setting(rope, key, POSITIVE) for key in ("low_freq_factor", "high_freq_factor"))
    return {"divisors": [_blend(rope, (high - count) / (high - low or 1e-3)) for count in turns]}


def _yarn(rope: Keys, turns: list[float]) -> Keys:
    """Peng et al., "YaRN" (arXiv:2309.00071)."""
    rope = {"beta_fast": 32, "beta_slow": 1} | rope
    first, last = (  # the indices of the pairs that turn `beta_fast` and `beta_slow` times
        len(turns) * log(turns[0] / setting(rope, key, POSITIVE)) / log(rope["rope_theta"])
        for key in ("beta_fast", "beta_slow")
    )
    if rope.get("truncate", True):
        first, last = floor(first), ceil(last)
    first, last = max(first, 0), min(last, 2 * len(turns) - 1)
    divisors = [_blend(rope, (index - first) / (last - first or 1e-3)) for index in range(len(turns))]
    growth = 0.1 * log(max(rope["factor"], 1))
    pair = ("mscale", "mscale_all_dim")  # they apply only if both are given
    above, below = (setting(rope, key, POSITIVE) for key in pair) if all(map(rope.get, pair)) else (1, 0)
    return {"divisors": divisors, "scale": rope.get("attention_factor", (1 + growth * above) / (1 + growth * below))}


def _longrope(rope: Keys, turns: list[float]) -> Keys:
    """Ding et al., "LongRoPE" (arXiv:2402.13753)."""
    rule = Rule(
        f"a list of {len(turns)} numbers above zero",
        lambda value: isinstance(value, list) and len(value) == len(turns) and all(map(POSITIVE.holds, value)),
    )
    scale = sqrt(1 + log(max(setting(rope, "factor", POSITIVE), 1)) / log(setting(rope, ORIGINAL, ABOVE_ONE)))
    return {
        "divisors": setting(rope, "short_factor", rule),
        "long_divisors": setting(rope, "long_factor", rule),
        "scale": rope.get("attention_factor", scale),
    }


def _blend(rope: Keys, share: float) -> float:
    """The divisor of a frequency that is `share` of the way from unchanged to divided by the factor."""
    share = min(max(share, 0), 1)
    return float(1 / (1 - share + share / setting(rope, "factor", POSITIVE)))


SCALINGS: dict[str, Callable[[Keys, list[float]], Keys]] = {
    "default": lambda rope, turns: {},
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
