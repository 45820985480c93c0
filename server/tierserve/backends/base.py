"""What the engine asks of a back end."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from tierserve.backends.batch import Batch, Draws
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.spec import Spec

DType = Literal["float32", "bfloat16", "int8"]


@dataclass(frozen=True)
class Setup:
    """What a back end is built for. Every back end's constructor takes a `Network` and one of these."""

    device: torch.device
    dtype: DType
    threads: int
    pages: int  # in the KV pool
    max_rows: int  # in a step
    max_outputs: int  # in a step; it bounds the runs too
    sampled_ids: int  # ids from here on are never sampled


class Backend(Protocol):
    name: str
    setup: Setup

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """Stores the rows' KV and gives float32 logits, [outputs, vocab_size], valid until the next call.

        `previous` is what `sample` last gave, for the rows that carry a token over. It is None if no
        row does, as is always the case on a CPU. On a GPU neither method waits for the device.
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Gives a fresh tensor of one id per row of `logits`, which it leaves as they are."""


def page_bytes(spec: Spec, dtype: DType) -> int:
    """KV is held in 16 bits unless the weights are float32."""
    return 2 * spec.n_layers * PAGE_TOKENS * spec.head_dim * (4 if dtype == "float32" else 2)
