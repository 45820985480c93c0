"""Mistral: a sliding window in every layer, or in those that `layer_types` names."""

from typing import Any

from tierserve.model.formats.adapter import Adapter, Config, windows
from tierserve.model.formats.rope_settings import rotation


def _settings(config: Config) -> dict[str, Any]:
    return rotation(config) | {"windows": windows(config, lambda layer: config["sliding_window"])}


ADAPTERS = [
    Adapter(
        name="mistral",
        classes=("MistralForCausalLM", "MinistralForCausalLM"),
        defaults={"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        settings=_settings,
    )
]
