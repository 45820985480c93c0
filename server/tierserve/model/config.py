"""`model.json` to a Spec and back. The paper's format leaves out keys with default values, so those are here."""

import difflib
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from tierserve.errors import ModelError
from tierserve.model.spec import Activation, Rotary, Rounding, Spec

FORMAT_VERSION = 1  # of the keys that we add; a file without them is in the authors' format and has no version


class Rule(NamedTuple):
    """What one key of a model's configuration, or of a training recipe, may hold."""

    wanted: str
    holds: Callable[[Any], bool]
    read: Callable[[Any], Any] = lambda value: value  # converts a value that passed `holds`


def checked(values: Mapping[str, Any], rules: Mapping[str, Rule], kind: str, prefix: str = "") -> dict[str, Any]:
    """Reads each value by the rule of its key. A refusal calls the key a `kind`, and puts `prefix` before it."""
    for key, value in values.items():
        if key not in rules:
            close = difflib.get_close_matches(key, rules, n=1)
            otherwise = f"use one of {', '.join(rules)}." if len(rules) < 16 else "remove it."
            fix = f"did you mean {prefix + close[0]!r}?" if close else otherwise
            raise ModelError(f"Unknown {kind} {prefix + key!r}: {fix}")
        if not rules[key].holds(value):
            raise ModelError(f"The {kind} {prefix + key!r} must be {rules[key].wanted}, not {value!r:.80}.")
    return {key: rules[key].read(value) for key, value in values.items()}


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _by_size(rule: Rule) -> Rule:
    return Rule(
        f"an object that gives each tier's size {rule.wanted}",
        lambda value: (
            isinstance(value, Mapping) and all(str(k).isdecimal() and rule.holds(v) for k, v in value.items())
        ),
    )


def list_of(rule: Rule) -> Rule:
    return Rule(
        f"a list in which each is {rule.wanted}",
        lambda value: isinstance(value, list | tuple) and all(map(rule.holds, value)),
        lambda value: tuple(map(rule.read, value)),
    )


COUNT = Rule("a whole number above zero", lambda value: type(value) is int and value > 0)
NUMBER = Rule("a number", lambda value: type(value) in (int, float) and math.isfinite(value))
POSITIVE = Rule("a number above zero", lambda value: NUMBER.holds(value) and value > 0)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
INCREASING_COUNTS = Rule(
    "an increasing list of whole numbers above zero",
    lambda value: (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(map(COUNT.holds, value))
        and all(a < b for a, b in pairwise(value))
    ),
)
NAME = Rule(  # it ends up in model ids, headers and metric labels
    "a name of letters, digits, '_', '.' and '-' other than 'auto'",
    lambda value: (
        isinstance(value, str) and bool(re.fullmatch(r"[\w.-]+", value, re.ASCII)) and value.lower() != "auto"
    ),
)

WHOLE = Rule("a whole number", lambda value: type(value) is int and value >= 0)
ROTARY_RULES = {"features": WHOLE, "theta": POSITIVE, "scale": POSITIVE}
ROTARY_RULES |= dict.fromkeys(("divisors", "long_divisors"), list_of(POSITIVE))
ROTARY = Rule(
    f"an object with {', '.join(ROTARY_RULES)}, of which only the first is needed",
    lambda value: (
        isinstance(value, Mapping)
        and "features" in value
        and all(key in ROTARY_RULES and ROTARY_RULES[key].holds(each) for key, each in value.items())
    ),
)

SHELL_RULES = {
    "trunk_norm": one_of("group", "block", "cumulative"),
    "terminal_norm": one_of("full", "trunk"),
    "separate_terminal_norms": FLAG,
    "readout": one_of("separate", "shared"),
    "stage_grad_scale": Rule("a number from 0 to 1", lambda value: NUMBER.holds(value) and 0 <= value <= 1),
    "width_router": FLAG,
    "width_router_hidden": COUNT,
}
LLAMA_RULES = {
    "architecture": NAME,
    **dict.fromkeys(("n_heads", "n_kv_heads", "short_context"), COUNT),
    **dict.fromkeys(("tie_embeddings", "head_norms", "branch_norms"), FLAG),
    **dict.fromkeys(("embedding_scale", "attention_scale"), POSITIVE),
    "biases": list_of(one_of("attn.qkv", "attn.out", "mlp.w1", "mlp.w3", "mlp.w2")),
    "activation": one_of(*get_args(Activation)),
    "gain_offset": NUMBER,
    "rotaries": list_of(ROTARY),
    "windows": list_of(WHOLE),
}
OWN_RULES = {
    "tier_names": _by_size(NAME),
    "tier_losses": _by_size(NUMBER),
    "keep_trunk_norm": FLAG,
    "rope_theta": POSITIVE,
    "rope_rounding": one_of(*get_args(Rounding)),
    **LLAMA_RULES,
}
RULES = {
    "type": one_of("shell", "dense", "llama"),
    **dict.fromkeys(("vocab_size", "seq_len", "base_width", "head_dim", "ffn_hidden"), COUNT),
    "n_layers": Rule("a whole number from 1 to 1024", lambda value: COUNT.holds(value) and value <= 1024),
    "supported": INCREASING_COUNTS,
    "trained": INCREASING_COUNTS,
    "mode": one_of("full", "ffn"),
    "gated_attention": FLAG,
    "norm": one_of("rms", "layer"),
    **dict.fromkeys(("norm_eps", "residual_scale", "width_multiplier", "ffn_expansion", "init_std"), POSITIVE),
    "parameterization": one_of("mu_elastic", "sp"),
    "internal_scaling": FLAG,
    "alpha": Rule('a number or "learnable"', lambda value: value == "learnable" or NUMBER.holds(value)),
    "proxy_width": COUNT,
    "readout_scaling": one_of("init_lr", "multiplier"),
    **SHELL_RULES,
    **OWN_RULES,
}
SPEED_KEYS = ("matmul", "fused_norm", "activation_checkpointing")  # they choose among the authors' kernels

COMMON_DEFAULTS = {"type": "shell", "vocab_size": 50432, "seq_len": 2048, "n_layers": 32, "proxy_width": 128}
TYPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "shell": {"base_width": 128, "head_dim": 128, "ffn_hidden": 128, "supported": (4, 5, 6, 7, 8)},
    "dense": {"base_width": 64, "head_dim": 64, "ffn_hidden": 256, "supported": (6, 7, 8, 9, 10)},
    "llama": {
        "base_width": 4096,
        "head_dim": 128,
        "ffn_hidden": 11008,
        "supported": (1,),
        "gated_attention": False,
        "parameterization": "sp",
    },
}
SP_DEFAULTS = {"width_multiplier": 1.0, "ffn_expansion": 1.0, "internal_scaling": False, "alpha": 1.0}


def parse_spec(config: Mapping[str, Any]) -> Spec:
    values: dict[str, Any] = COMMON_DEFAULTS | _given(config)
    values = TYPE_DEFAULTS[values["type"]] | values
    if values.pop("parameterization", "mu_elastic") == "sp":
        values = SP_DEFAULTS | values
    values.setdefault("width_multiplier", values["base_width"] / values["proxy_width"])
    values.setdefault("ffn_expansion", values["ffn_hidden"] / values["base_width"])
    del values["proxy_width"]
    values.setdefault("trained", values["supported"])
    values["rotaries"] = [Rotary(**_frozen(rotary)) for rotary in values.get("rotaries", ())]
    for key in ("tier_names", "tier_losses"):
        values[key] = {int(size): value for size, value in values.get(key, {}).items()}
    spec = Spec(**_frozen(values))
    _check_consistent(spec)
    return spec


def spec_json(spec: Spec) -> dict[str, Any]:
    """Writes all the paper's keys. Ours appear only if they differ from the default, and then with a version."""
    values: dict[str, Any] = json.loads(json.dumps(asdict(spec)))
    usual = {field.name for field in fields(spec) if values[field.name] in (field.default, {}, [])}
    left_out = {*(usual & OWN_RULES.keys()), *(SHELL_RULES if spec.type != "shell" else ())}
    if spec.type != "dense":
        left_out.add("mode")
    config = {key: value for key, value in values.items() if key not in left_out}
    if spec.type == "llama" or config.keys() & OWN_RULES.keys():
        config["format_version"] = FORMAT_VERSION
    return config


def _frozen(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    """The checked keys that affect the model. A null asks for the default, so it is left out."""
    version = config.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ModelError(f"The model has format_version {version!r} and we read {FORMAT_VERSION}: upgrade tierserve.")
    given = {k: v for k, v in config.items() if v is not None and k not in (*SPEED_KEYS, "format_version")}
    return checked(given, RULES, "model key")


def _check_consistent(spec: Spec) -> None:
    if not set(spec.trained) <= set(spec.supported):
        raise ModelError(f"'trained' {list(spec.trained)} must be drawn from 'supported' {list(spec.supported)}.")
    if spec.head_dim % 2:
        raise ModelError(f"'head_dim' must be even, as rotation pairs its features, not {spec.head_dim}.")
    if spec.type == "llama":
        top = spec.tiers[-1]
        if spec.supported != (1,) or spec.gated_attention:
            raise ModelError(
                "A model of type llama has one tier and no gate: remove 'supported' and 'gated_attention'."
            )
        if top.heads == 0 or top.heads % top.kv_heads:
            raise ModelError(f"The {top.heads} attention heads must be a multiple of the {top.kv_heads} KV heads.")
        if ("mlp.w1" in spec.biases) != ("mlp.w3" in spec.biases):
            raise ModelError("'biases' must have both mlp.w1 and mlp.w3, or neither.")
        if spec.rotaries and spec.rope_theta != Spec.rope_theta:
            raise ModelError("Each of 'rotaries' has a theta of its own: remove 'rope_theta'.")
        for rotary in spec.rotaries:
            lengths = {2 * len(divisors) for divisors in (rotary.divisors, rotary.long_divisors) if divisors}
            if rotary.features % 2 or rotary.features > spec.head_dim or lengths - {rotary.features}:
                raise ModelError(
                    f"A rotation of {rotary.features} features does not fit: they must be an even number, "
                    f"at most 'head_dim' ({spec.head_dim}), with one divisor for each pair."
                )
    elif stray := [repr(key) for key in LLAMA_RULES if key in spec_json(spec)]:
        raise ModelError(f"Some keys are for models of type llama: remove {', '.join(stray)}.")
    elif spec.base_width % spec.head_dim:
        raise ModelError(f"'head_dim' ({spec.head_dim}) must divide 'base_width' ({spec.base_width}).")
    names = [tier.name.lower() for tier in spec.tiers]
    if len(set(names)) < len(names):
        raise ModelError(f"Each tier needs a name of its own, but 'tier_names' makes them {', '.join(names)}.")
