"""What the parts measure, on a GPU and in a rehearsal."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.published import CONFIGS


def _qwen3(layers: int, width: int, hidden: int, heads: int, **more: object) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    named = {"architectures": ["Qwen3ForCausalLM"], "num_attention_heads": heads}
    return CONFIGS["Qwen3-0.6B"] | sizes | named | more


@dataclass(frozen=True)
class Sizes:
    device: Literal["cuda", "cpu"]
    ladder: dict[str, dict[str, Any]]  # each rung's config.json
    streams: int
    tokens: int  # in, and out
    long_prompt: int
    repeats: int
    product_rows: tuple[int, ...]
    requests: int  # for each rate of the budgets' trial
    trainer_steps: int
    tests: tuple[str, ...]


REAL = Sizes(
    device="cuda",
    ladder={
        "Qwen3-0.6B": _qwen3(28, 1024, 3072, 16),
        "Qwen3-1.7B": _qwen3(28, 2048, 6144, 16),
        "Qwen3-8B": _qwen3(36, 4096, 12_288, 32, tie_word_embeddings=False),
    },
    streams=256,
    tokens=128,
    long_prompt=2047,
    repeats=3,
    product_rows=(1, 256, 2048, 8192),
    requests=1000,
    trainer_steps=20,
    tests=("tests/gpu", "-m", "not without_gpu"),
)
TINY = {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 272, "max_position_embeddings": 64}
REHEARSAL = Sizes(
    device="cpu",
    ladder={f"tiny-{width}": _qwen3(1, width, 2 * width, 2, **TINY) for width in (16, 32, 48)},
    streams=2,
    tokens=2,
    long_prompt=17,
    repeats=1,
    product_rows=(1,),
    requests=20,
    trainer_steps=1,
    tests=("tests/gpu/test_startup.py::test_sound_kernels_are_kept",),
)
