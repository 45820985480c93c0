"""What the engine asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tierserve.backends.batch import Batch, Draws
from tierserve.model.kv_layout import KVLayout
from tierserve.model.lineup import DType
from tierserve.model.spec import Spec


@dataclass(frozen=True)
class Setup:
    """What a back end is built for. Every back end's constructor takes a `Network` and one of these."""

    device: torch.device
    dtype: DType
    threads: int
    pages: int  # the KV pool's frames, which for a lone model are its pages
    max_rows: int  # in a step
    max_outputs: int  # in a step; it bounds the runs too
    sampled_ids: int  # ids from here on are never sampled
    most_tokens: int = 2**30  # that the KV pool could hold of one sequence
    page_rows: int = 512  # the sequences that may hold pages at once

    def context(self, spec: Spec) -> int:
        """The longest sequence. A rotary table for all of a model's context could take hundreds of megabytes."""
        return min(spec.seq_len, self.most_tokens)


class Backend(Protocol):
    name: str
    setup: Setup

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """Stores the rows' KV and gives float32 logits, [outputs, vocab_size], valid until the next call.

        `previous` is what any rung's `sample` last gave, for the rows that carry a token over. It is None if
        no row does. On a GPU neither method waits for the device.
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Gives a fresh tensor of one id per row of `logits`, which it leaves as they are."""


@dataclass(frozen=True)
class Backends:
    """A loaded ladder. Its rungs share their threads and one KV pool, so one runs at a time.

    A batch gives a rung's own tier indices, and page numbers from that rung's `layout.pagings`. A frame that passes
    from one rung to another must go through `clear`, since bytes in another format could read as NaN.
    """

    rungs: list[Backend]
    layout: KVLayout
    clear: Callable[[list[int]], None]  # zeroes these frames, without waiting for a GPU


def lone_layout(spec: Spec, setup: Setup) -> KVLayout:
    """For a back end that is built by itself. Its frames are its pages."""
    return KVLayout.of([(spec, setup.dtype)], setup.pages)
