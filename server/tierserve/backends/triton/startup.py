"""Starts the Triton back end, checks it against the torch one, and falls back to that one if it fails.

The kernels are compiled on the user's machine, by their Triton for their card, so no test of ours has run them.
"""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tierserve.backends import sampling
from tierserve.backends.base import Backend, Backends, Setup
from tierserve.backends.batch import Batch, Draws
from tierserve.backends.torch_backend import TorchBackend, load_torch
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network
from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout, Paging
from tierserve.model.spec import Spec

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.08}  # of ‖logits − torch's‖ / ‖torch's‖, in any row
# Each step gives the next tokens of five sequences. Between them they use every size of tile.
STEPS = [(130, 90, 70, 40, 20), (1, 100, 1, 60, 3), (20, 1, 1, 4, 17), (1, 1, 3, 1, 1), (1,)]
INTERPRETED_STEPS = [(18, 1, 2)]


def start_checked(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout) -> Backends:
    """If one rung fails, all fall back."""
    try:
        return _checked(rungs, layout)
    except TierserveError:
        raise
    except Exception as error:
        log.exception(
            "THE TRITON KERNELS FAILED THEIR START-UP CHECK: serving from the torch back end on %s, "
            "which is many times slower. The cause: %r",
            rungs[0][1].device,
            error,
        )
    _release_memory()
    return load_torch(rungs, layout)


def _checked(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout) -> Backends:
    from tierserve.backends.triton.backend import check_setup, load_triton

    for _, setup in rungs:
        check_setup(setup)
    # The twins come first, one at a time, so that the card never holds any weights twice.
    trials = [_trial(*rung, paging) for rung, paging in zip(rungs, layout.pagings, strict=True)]
    backends = load_triton(rungs, layout)
    for backend, (batches, expected) in zip(backends.rungs, trials, strict=True):
        tolerance = TOLERANCE[backend.setup.dtype]
        for got, wanted in zip(_logits(backend, batches), expected, strict=True):
            if not (error := relative_error(got, wanted)) <= tolerance:  # NaN fails too
                raise ArithmeticError(f"logits differ from torch's by {error:.2g}, more than {tolerance}")
        if expected:
            _check_sampling(backend, expected[0][:1].repeat(16, 1))
        backends.clear(list(range(layout.frames)))
    return backends


def _trial(network: Network, setup: Setup, paging: Paging) -> tuple[list[Batch], list[Tensor]]:
    """Batches on a rung's own pages of the shared pool, and the logits that the torch back end gives for them alone."""
    steps = STEPS if setup.device.type == "cuda" else INTERPRETED_STEPS
    batches = trial_batches(network.spec, replace(setup, pages=setup.pages * len(paging.offsets)), steps)
    count = 1 + max((int(batch.pages.max()) for batch in batches), default=0)
    expected = _logits(TorchBackend(network, replace(setup, pages=count)), batches)
    _release_memory()
    # The last frames, where an offset that overflowed would show.
    frames = list(range(setup.pages - paging.frames_for(count), setup.pages))
    pages = np.array(paging.pages(frames, count), np.int32)
    return [replace(batch, pages=pages[batch.pages]) for batch in batches], expected


def relative_error(got: Tensor, wanted: Tensor) -> float:
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-6)).max())


def trial_batches(spec: Spec, setup: Setup, steps: Sequence[tuple[int, ...]]) -> list[Batch]:
    """Sequences at tiers from the top to the lowest. A step that the context or the pool cannot hold is left out."""
    heads = spec.tiers[-1].kv_heads
    count = min(len(steps[0]), setup.pages // heads)
    longest = min(sum(map(max, steps)), spec.short_context or setup.context(spec), setup.context(spec))
    blocks = min(math.ceil(longest / PAGE_TOKENS), setup.pages // (count * heads))
    generator = np.random.default_rng(0)
    pages = generator.permutation(count * heads * blocks).reshape(count, heads, blocks)
    tiers, done, batches = np.linspace(len(spec.tiers) - 1, 0, count).round(), np.zeros(count), []
    for step in steps:
        lengths = np.array(step[:count])
        runs, rows = len(lengths), lengths.sum()
        if rows <= setup.max_rows and (done[:runs] + lengths).max() <= min(blocks * PAGE_TOKENS, longest):
            tokens, carried = generator.integers(setup.sampled_ids, size=rows), np.full(rows, -1)
            arrays = (
                tiers[:runs],
                done[:runs],
                lengths,
                pages[:runs],
                tokens,
                carried,
                lengths.cumsum() - 1,
                tiers[:runs],
            )
            batches.append(Batch(*(array.astype(np.int32) for array in arrays)))
            done[:runs] += lengths
    return batches


def _logits(backend: Backend, batches: list[Batch]) -> list[Tensor]:
    return [backend.forward(batch, None).to("cpu", copy=True) for batch in batches]


def _check_sampling(backend: Backend, logits: Tensor) -> None:
    def cycle(*values: float) -> np.ndarray:
        return np.resize(np.array(values, np.float32), len(logits))

    keys = sampling.noise_keys(np.ones(1, np.int64), np.arange(len(logits)))
    draws = Draws(cycle(0, 1, 0.7, 1.5), cycle(0, 0, 20).astype(np.int32), cycle(1, 0.5), cycle(0, 0, 0, 0, 0.1), keys)
    got = backend.sample(logits.to(backend.setup.device), draws).cpu()
    wrong = int((got != sampling.sample(logits[:, : backend.setup.sampled_ids], draws)).sum())
    if wrong > 1:  # rounding may tip one near tie
        raise ArithmeticError(f"{wrong} of {len(logits)} samples differ from torch's")


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
