"""SmolLM3: a Llama in which every fourth layer does not rotate."""

from typing import Any

from tierserve.model.config import COUNT
from tierserve.model.formats.adapter import Adapter, Config, biases, by_layer, setting, windows
from tierserve.model.formats.rope_settings import rotation


def _settings(config: Config) -> dict[str, Any]:
    keys, interval = rotation(config), setting(config, "no_rope_layer_interval", COUNT)
    (rotary,) = keys["rotaries"]
    # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
    rotates = by_layer(config, "no_rope_layers", lambda layer: int((layer + 1) % interval > 0), (0, 1))
    sliding = config.get("use_sliding_window") and config.get("sliding_window")
    return keys | {
        "rotaries": [rotary if each else {"features": 0} for each in rotates],
        "windows": windows(config, lambda layer: sliding and not rotates[layer]),
        "biases": biases(config),
    }


ADAPTERS = [
    Adapter(
        name="smollm3",
        classes=("SmolLM3ForCausalLM",),
        defaults={
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "tie_word_embeddings": True,
        },
        settings=_settings,
    )
]
