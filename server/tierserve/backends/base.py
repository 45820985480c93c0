"""What the engine asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.model.kv_layout import KVLayout
from tierserve.model.lineup import DType
from tierserve.model.spec import Spec


@dataclass(frozen=True)
class Setup:
    """What a back end is built for. Every back end's constructor takes a `Network` and one of these."""

    device: torch.device
    dtype: DType
    threads: int
    pages: int  # the size of the KV pool in frames; with a single model, a frame is one page
    max_rows: int  # the most tokens in a step
    max_outputs: int  # the most rows of logits in a step, and also the most runs
    sampled_ids: int  # ids from here on are never sampled
    most_tokens: int = 2**30  # the longest sequence that the KV pool could hold
    page_rows: int = 512  # rows of the page table: one for each sequence that holds pages

    def context(self, spec: Spec) -> int:
        """The longest sequence to plan for. A rotary table for a model's whole context could take hundreds of MB."""
        return min(spec.seq_len, self.most_tokens)


class Backend(Protocol):
    name: str
    setup: Setup

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """Stores the rows' KV and gives float32 logits, [outputs, vocab_size], valid until the next call.

        `previous` is what any rung's `sample` last gave, for the rows that carry a token over. It is None if
        no row does. On a GPU neither method waits for the device.
        """

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        """Gives a fresh tensor of one id per row of `logits`, and does not change `logits`."""


@dataclass(frozen=True)
class Backends:
    """A loaded ladder. Its rungs share their threads and one KV pool, so one runs at a time.

    A batch gives a rung's own tier indices, and page numbers from that rung's `layout.pagings`. A frame that passes
    from one rung to another must go through `clear`, since bytes in another format could read as NaN.
    """

    rungs: list[Backend]
    layout: KVLayout
    clear: Callable[[list[int]], None]  # zeroes these frames, without waiting for a GPU


def single_model_layout(spec: Spec, setup: Setup) -> KVLayout:
    """The KV layout of a back end that is not part of a ladder, in which each frame is one page."""
    return KVLayout.of([(spec, setup.dtype)], setup.pages)
