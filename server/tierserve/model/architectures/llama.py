"""Llama 1 to 3.3, and the many models in their shape, such as SmolLM2."""

from tierserve.model.formats.adapter import Adapter, biases
from tierserve.model.formats.rope_settings import rotation

ADAPTERS = [
    Adapter(
        name="llama",
        classes=("LlamaForCausalLM",),
        defaults={"max_position_embeddings": 2048},
        fixed={"rope_interleaved": False},
        settings=lambda config: rotation(config) | {"biases": biases(config)},
    )
]
