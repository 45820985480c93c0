"""An ordinary model in the layout of its own architecture, which transformers loads with no code of ours.

A spec keeps what a config.json meant, not how it was spelt. So we try the usual spellings, and take the first that the
architecture's adapter reads back as the same model.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tierserve.errors import ModelError
from tierserve.model.architectures import adapters, find_adapter, hub_spec
from tierserve.model.formats.adapter import GLOBAL, LOCAL, SIZES
from tierserve.model.formats.checkpoint import locate
from tierserve.model.formats.export import write_tensors
from tierserve.model.formats.files import WEIGHTS_FILE
from tierserve.model.formats.rope_settings import ORIGINAL
from tierserve.model.model import LazyWeights, Model
from tierserve.model.spec import Rotary, Spec

Config = dict[str, Any]

LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}


def ordinary_config(spec: Spec) -> Config | None:
    """None if no architecture that we know computes this model, as may be so of a model.json written by hand."""
    for config in _spellings(spec):
        with suppress(ModelError):
            if _close(_computed(hub_spec(config)), _computed(spec)):
                return config
    return None


def write_weights(model: Model, config: Config, folder: Path, dtype: torch.dtype) -> None:
    """Writes the tensors under the architecture's names, by running the loader's mapping backwards."""
    sources, pieces = find_adapter(config).sources(model.spec), defaultdict(list)
    for ours, parts in sources.items():
        start = 0
        for theirs, (rows, *_) in parts.items():
            pieces[theirs].append((ours, slice(start, start := start + rows)))

    def joined(theirs: str) -> Tensor:
        return torch.cat([model.weights[ours][rows] for ours, rows in pieces[theirs]])

    tensors = LazyWeights({theirs: partial(joined, theirs) for theirs in pieces})
    write_tensors(folder / WEIGHTS_FILE, locate(sources)[1], tensors, dtype)


def _spellings(spec: Spec) -> Iterator[Config]:
    layers, top = range(spec.n_layers), spec.tiers[0]
    windows = [spec.windows[layer % len(spec.windows)] if spec.windows else 0 for layer in layers]
    rotaries = [spec.rotary(layer) for layer in layers]
    # Where layers differ, the first that rotates and sees everything has the settings that stand for the model.
    rotary = min(zip(rotaries, windows, strict=True), key=lambda each: (not each[0].features, each[1]))[0]
    config: Config = {
        "model_type": spec.architecture,
        "architectures": [each.classes[0] for each in adapters() if each.name == spec.architecture],
        **{theirs: getattr(spec, ours) for theirs, ours in SIZES.items()},
        "num_attention_heads": top.heads,
        "num_key_value_heads": top.kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
        "tie_word_embeddings": spec.tie_embeddings,
        "attention_bias": "attn.out" in spec.biases,
        "mlp_bias": "mlp.w2" in spec.biases,
        "rope_theta": rotary.theta,
        "sliding_window": max(windows) or None,
    }
    activation = "silu" if spec.activation == "silu" else "gelu_pytorch_tanh"
    config["hidden_activation" if spec.architecture == "gemma3_text" else "hidden_act"] = activation
    if len(set(windows)) > 1 or spec.architecture not in ("llama", "mistral", "phi3"):
        config["layer_types"] = [LOCAL if window else GLOBAL for window in windows]
        config["use_sliding_window"] = any(windows)
    if 0 < rotary.features < spec.head_dim:
        config["partial_rotary_factor"] = rotary.features / spec.head_dim
    if spec.architecture == "smollm3":
        config["no_rope_layers"] = [int(each.features > 0) for each in rotaries]
    if spec.architecture == "phi3":
        config[ORIGINAL] = spec.short_context or spec.seq_len
    if spec.architecture == "gemma3_text":
        config["rope_local_base_freq"] = rotaries[windows.index(max(windows))].theta
        config["query_pre_attn_scalar"] = round((spec.attention_scale or 1) ** -2)
    for scaling in _scalings(spec, rotary):
        yield config | {"rope_scaling": scaling}


def _scalings(spec: Spec, rotary: Rotary) -> Iterator[Config | None]:
    """The `rope_scaling` values to try. LongRoPE can express any other, but comes last as fewer programs know it."""
    factor, original = max(rotary.divisors, default=1.0), spec.short_context or spec.seq_len
    yield None
    if spec.architecture != "phi3":  # which has only LongRoPE
        yield {"rope_type": "linear", "factor": factor}
        yield LLAMA_3 | {"factor": factor}
        yield {"rope_type": "yarn", "factor": factor, ORIGINAL: round(spec.seq_len / factor)}
    yield {
        "rope_type": "longrope",
        "short_factor": list(rotary.divisors),
        "long_factor": list(rotary.long_divisors or rotary.divisors),
        "attention_factor": rotary.scale,
        "factor": spec.seq_len / original,
        ORIGINAL: original,
    }


def _computed(spec: Spec) -> Config:
    """All that decides the logits, in one spelling."""
    layers, top = range(spec.n_layers), spec.tiers[0]
    rotaries = (replace(each, long_divisors=each.long_divisors or each.divisors) for each in map(spec.rotary, layers))
    plain = replace(
        spec,
        n_heads=top.heads,
        n_kv_heads=top.kv_heads,
        biases=tuple(sorted(spec.biases)),
        rotaries=tuple(rotaries),
        rope_theta=Spec.rope_theta,
        windows=tuple(map(spec.window, layers)),
        init_std=Spec.init_std,
        tier_names={},
        tier_losses={},
    )
    return asdict(plain)


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return _close(tuple(one.values()), tuple(other.values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    return isclose(one, other) if isinstance(one, float) and isinstance(other, float) else bool(one == other)
