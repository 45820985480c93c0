"""Reads a model as transformers saves it, by the adapter of its architecture, as a supernet of one tier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from json import dumps
from typing import Any, TypeVar

from tierserve.errors import ModelError
from tierserve.model.config import COUNT, POSITIVE, Rule, parse_spec
from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import Sources, tensor_shapes

Config = Mapping[str, Any]
Item = TypeVar("Item")

LOCAL, GLOBAL = "sliding_attention", "full_attention"  # the values in `layer_types`
SIZES = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "n_layers",
    "hidden_size": "base_width",
    "intermediate_size": "ffn_hidden",
    "num_attention_heads": "n_heads",
    "max_position_embeddings": "seq_len",
}
HUB_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
MODEL_NAMES = {
    "embed.weight": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "readout.weight": "lm_head.weight",
}
LAYER_NAMES = {
    "attn_norm": ("input_layernorm",),
    "attn.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.q_norm": ("self_attn.q_norm",),
    "attn.k_norm": ("self_attn.k_norm",),
    "attn.out": ("self_attn.o_proj",),
    "ffn_norm": ("post_attention_layernorm",),
    "mlp.w1": ("mlp.gate_proj",),
    "mlp.w3": ("mlp.up_proj",),
    "mlp.w2": ("mlp.down_proj",),
}


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What sets one architecture apart from the plainest Llama."""

    name: str  # its `model_type`
    classes: tuple[str, ...]  # as `architectures` may list them
    defaults: Config  # what transformers assumes for keys that config.json leaves out
    settings: Callable[[Config], dict[str, Any]]  # from config.json, the keys of model.json that are not mere sizes
    fixed: Config = field(default_factory=dict)  # keys for which we support only this value (or null)
    layer_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where they are not LAYER_NAMES
    text_config: Callable[[Config], Config] = lambda config: config  # the language model's part of config.json
    text_name: Callable[[str], str | None] = lambda name: name  # a tensor's name in that part; None if it is not in it

    def spec(self, stored: Config) -> Spec:
        config = {"hidden_act": "silu", "rms_norm_eps": 1e-6, **self.defaults, **self.text_config(stored)}
        for key, value in self.fixed.items():
            if config.get(key) not in (None, value):
                raise ModelError(
                    f"{key!r} = {config[key]!r} is not supported: use a model in which it is {dumps(value)}."
                )
        sizes = {ours: setting(config, theirs, COUNT) for theirs, ours in SIZES.items()}
        config["head_dim"] = config.get("head_dim") or sizes["base_width"] // sizes["n_heads"]
        common = {
            "type": "llama",
            "architecture": self.name,
            "head_dim": setting(config, "head_dim", COUNT),
            "n_kv_heads": config.get("num_key_value_heads") or sizes["n_heads"],
            "norm_eps": setting(config, "rms_norm_eps", POSITIVE),
            "activation": activation(config, "hidden_act"),
            "tie_embeddings": config.get("tie_word_embeddings"),
        }
        values = common | sizes | self.settings(config)
        return parse_spec(values | {key: _period(values.get(key, [])) for key in ("rotaries", "windows")})

    def sources(self, spec: Spec) -> Sources:
        keys, names = spec.tiers[0].kv_heads * spec.head_dim, LAYER_NAMES | dict(self.layer_names)
        sources: Sources = {}
        for ours, (rows, *columns) in tensor_shapes(spec).items():
            if ours in MODEL_NAMES:
                parts = [MODEL_NAMES[ours]]
            else:
                _, index, *path, suffix = ours.split(".")
                parts = [f"model.layers.{index}.{part}.{suffix}" for part in names[".".join(path)]]
            counts = (rows - 2 * keys, keys, keys) if len(parts) == 3 else (rows,)  # queries, keys and values
            sources[ours] = {part: (count, *columns) for part, count in zip(parts, counts, strict=True)}
        return sources


def setting(config: Config, key: str, rule: Rule) -> Any:
    if not rule.holds(config.get(key)):
        raise ModelError(f"config.json must give {key!r} as {rule.wanted}, not {config.get(key)!r:.80}.")
    return config[key]


def activation(config: Config, key: str) -> str:
    if str(config[key]) not in HUB_ACTIVATIONS:
        raise ModelError(f"{key!r} = {config[key]!r} is not supported: use a model with {', '.join(HUB_ACTIVATIONS)}.")
    return HUB_ACTIVATIONS[config[key]]


def biases(config: Config) -> list[str]:
    """The matrices that have a bias, according to `attention_bias` and `mlp_bias`."""
    attention = ["attn.qkv", "attn.out"] if config.get("attention_bias") else []
    return attention + (["mlp.w1", "mlp.w3", "mlp.w2"] if config.get("mlp_bias") else [])


def by_layer(config: Config, key: str, usual: Callable[[int], Item], choices: Sequence[Item]) -> list[Item]:
    """The list under `key`, or else the `usual` value of each layer."""
    count = config["num_hidden_layers"]
    if config.get(key) is None:
        return [usual(layer) for layer in range(count)]
    rule = Rule(
        f"a list with one of {', '.join(map(str, choices))} for each of the {count} layers",
        lambda value: isinstance(value, list) and len(value) >= count and all(each in choices for each in value),
    )
    return list(setting(config, key, rule)[:count])


def windows(config: Config, is_local: Callable[[int], object]) -> list[int]:
    """Each layer's window, or 0. `is_local` says which layers have one, unless `layer_types` does."""
    kinds = by_layer(config, "layer_types", lambda layer: LOCAL if is_local(layer) else GLOBAL, (LOCAL, GLOBAL))
    return [setting(config, "sliding_window", COUNT) if kind == LOCAL else 0 for kind in kinds]


def _period(values: list[Item]) -> list[Item]:
    """The shortest start of the list that gives the rest when repeated."""
    return next((values[:n] for n in range(1, len(values)) if values[n:] == values[:-n]), values)
