"""What generation_config.json says about sampling.

As in vLLM, the values that the file states apply whether or not it has `do_sample`, and the rest stay neutral.
transformers would decode greedily without `do_sample`, and with it would add a `top_k` of 50, but those are defaults of
that library and not choices of the model's authors. A stated `"do_sample": false` is a choice, and means greedy.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tierserve.model.formats.files import HUB_CONFIG_FILE, read_json

GENERATION_FILE = "generation_config.json"

_IN_RANGE: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value >= 0,
    "top_k": lambda value: value >= -1 and value == int(value),
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: value > 0,
}
# These are read elsewhere, or concern only speed and the form of transformers' results.
_HARMLESS = (
    *("_", "bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "transformers_version", "max_length"),
    *("use_cache", "cache_", "compile_", "disable_compile", "attn_implementation", "prefill_chunk_size"),
    *("output_", "return_", "assistant_", "num_assistant_", "target_lookbehind"),
)
# Any other setting is off when it is null, false, zero or empty.
_NEUTRAL = {
    "encoder_repetition_penalty": 1,
    "length_penalty": 1,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "typical_p": 1,
}
# Older versions of transformers wrote all their own defaults into config.json, so these are ignored there.
_LIBRARY_DEFAULTS = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": None, "repetition_penalty": 1}


def read_generation(folder: Path) -> dict[str, Any]:
    """Older models have no generation_config.json, and keep these settings in config.json."""
    if (folder / GENERATION_FILE).exists():
        return read_json(folder / GENERATION_FILE)
    config = read_json(folder / HUB_CONFIG_FILE) if (folder / HUB_CONFIG_FILE).exists() else {}
    return {name: config[name] for name, usual in _LIBRARY_DEFAULTS.items() if config.get(name, usual) != usual}


def sampling_defaults(settings: Mapping[str, Any]) -> dict[str, float]:
    """Values for the sampling fields that a request leaves out."""
    defaults = {
        name: int(value) if name == "top_k" else float(value)
        for name, in_range in _IN_RANGE.items()
        if type(value := settings.get(name)) in (int, float) and value is not None
        if abs(value) < 2**31 and in_range(value)
    }
    return defaults | {"temperature": 0.0} if settings.get("do_sample") is False else defaults


def unapplied_settings(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of settings that could change the text, and that we lack or that are out of range."""
    applied = sampling_defaults(settings)
    return tuple(
        name
        for name, value in settings.items()
        if name not in applied and not name.startswith(_HARMLESS)
        if (value is not None if name in _IN_RANGE else value and value != _NEUTRAL.get(name))
    )
