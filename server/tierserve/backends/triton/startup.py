"""Starts the Triton back end, and checks it against the torch one.

The kernels are compiled on the user's machine, by their Triton for their card, so no test of ours has run them.
"""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tierserve.backends import sampling
from tierserve.backends.base import Backend, Backends, Setup
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.loading import float_type
from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.check_batches import covering_batches
from tierserve.errors import KernelFault, TierserveError
from tierserve.model.blocks import Network
from tierserve.model.kv_layout import KVLayout, Paging

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.08}  # of ‖logits − torch's‖ / ‖torch's‖, in a step's median row
WORST_ROW = 4  # the worst row may be off by this many tolerances: some magnify rounding, but a wrong one is off by 1
INTERPRETED_ROWS = [32]  # the interpreter has one size of tile, and takes a second a step


def start_checked(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout) -> Backends:
    """Raises KernelFault if any rung fails. The device may then be of no more use to this process."""
    pools = list[KVPool]()
    try:
        return _checked(rungs, layout, pools)
    except TierserveError:
        raise
    except Exception as error:
        log.exception("THE TRITON KERNELS FAILED THEIR START-UP CHECK on %s. The cause: %r", rungs[0][1].device, error)
        cause = type(error).__name__
    for pool in pools:  # Triton may keep the arguments of its launches alive
        pool.memory.untyped_storage().resize_(0)
    raise KernelFault(
        f"The Triton kernels failed their start-up check with {cause}: use --backend torch, which is many times "
        "slower, and report the log with the output of python -m benchmarks.gpu."
    )


def _checked(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout, pools: list[KVPool]) -> Backends:
    from tierserve.backends.triton.backend import check_setup, load_triton

    check_setup(rungs[0][1])
    # The reference back ends run first, one at a time, so that the card never holds any weights twice.
    trials = [_trial(*rung, paging) for rung, paging in zip(rungs, layout.pagings, strict=True)]
    pools.append(KVPool.zeros(layout, rungs[0][1].device))
    backends = load_triton(rungs, pools[0])
    for backend, (batches, expected) in zip(backends.rungs, trials, strict=True):
        tolerance = TOLERANCE[float_type(backend.setup.dtype)]
        for batch, wanted in zip(batches, expected, strict=True):
            errors = row_errors(backend.forward(batch, None).cpu(), wanted)
            if not (errors.median() <= tolerance and errors.max() <= WORST_ROW * tolerance):  # NaN fails too
                raise ArithmeticError(
                    f"in a step of {len(batch.tokens)} rows and {len(errors)} outputs in {backend.setup.dtype}, logits "
                    f"differ from torch's by {errors.median():.2g}, and at worst by {errors.max():.2g}"
                )
        if expected:
            _check_sampling(backend, expected[0][:1].repeat(16, 1))
        pools[0].memory.zero_()
    return backends


def _trial(network: Network, setup: Setup, paging: Paging) -> tuple[list[Batch], list[Tensor]]:
    """Batches on a rung's own pages of the shared pool, and the logits that the torch back end gives for them alone."""
    own = replace(setup, pages=setup.pages * len(paging.offsets))
    batches = covering_batches(network.spec, own, None if setup.device.type == "cuda" else INTERPRETED_ROWS)
    count = 1 + max((int(batch.pages.max()) for batch in batches), default=0)
    reference = TorchBackend(network, replace(setup, pages=count))
    expected = [reference.forward(batch, None).cpu() for batch in batches]
    del reference
    release_memory()
    # The check uses the pool's last frames, where an offset that overflowed would show.
    frames = list(range(setup.pages - paging.frames_for(count), setup.pages))
    pages = np.array(paging.pages(frames, count), np.int32)
    return [replace(batch, pages=pages[batch.pages]) for batch in batches], expected


def row_errors(got: Tensor, wanted: Tensor) -> Tensor:
    errors: Tensor = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-6)
    return errors


def _check_sampling(backend: Backend, logits: Tensor) -> None:
    def cycle(*values: float) -> np.ndarray:
        return np.resize(np.array(values, np.float32), len(logits))

    keys = sampling.noise_keys(np.ones(1, np.int64), np.arange(len(logits)))
    draws = SamplingBatch(
        cycle(0, 1, 0.7, 1.5), cycle(0, 0, 20).astype(np.int32), cycle(1, 0.5), cycle(0, 0, 0, 0, 0.1), keys
    )
    got = backend.sample(logits.to(backend.setup.device), draws).cpu()
    wrong = int((got != sampling.sample(logits[:, : backend.setup.sampled_ids], draws)).sum())
    if wrong > 1:  # rounding may decide one close draw differently
        raise ArithmeticError(f"{wrong} of {len(logits)} samples differ from torch's")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
