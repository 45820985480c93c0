"""Drives the native back end with no engine or server around it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from benchmarks.costs import Run
from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch, Ints
from tierserve.backends.native.backend import NativeBackend
from tierserve.model.blocks import Network
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.lineup import DType
from tierserve.model.spec import Spec

MAX_ROWS = 512
MAX_POSITIONS = 4096  # of all runs together


def build(network: Network, dtype: DType, threads: int) -> NativeBackend:
    spec = network.spec
    pages = spec.tiers[-1].kv_heads * MAX_POSITIONS // PAGE_TOKENS
    torch.set_num_threads(1)  # as the engine does
    return NativeBackend(
        network, Setup(torch.device("cpu"), dtype, threads, pages, MAX_ROWS, MAX_ROWS, spec.vocab_size)
    )


def make_batch(spec: Spec, runs: Sequence[Run], tokens: ArrayLike | None = None, every_row: bool = False) -> Batch:
    """Reads out each run's last row, or every row. A lone run always gets the same pages, so it can be continued."""
    tiers, starts, lengths = map(_ints, zip(*runs, strict=True))
    rows, blocks = int(lengths.sum()), -(-int((starts + lengths).max()) // PAGE_TOKENS)
    shape = (len(runs), blocks, spec.tiers[-1].kv_heads)
    pages = _ints(np.arange(np.prod(shape)).reshape(shape).transpose(0, 2, 1))
    ids = np.random.default_rng(0).integers(spec.vocab_size, size=rows) if tokens is None else tokens
    outputs = np.arange(rows) if every_row else lengths.cumsum() - 1
    output_tiers = np.repeat(tiers, lengths)[outputs]
    return Batch(tiers, starts, lengths, pages, _ints(ids), _ints(np.full(rows, -1)), _ints(outputs), output_tiers)


def _ints(values: ArrayLike) -> Ints:
    return np.ascontiguousarray(values, np.int32)
