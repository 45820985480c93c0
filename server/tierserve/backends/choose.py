"""Turns `auto` into a device, a KV pool and a back end, and loads a ladder on them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch

from tierserve.backends import memory_budget
from tierserve.backends.base import Backends, Setup
from tierserve.backends.threads import available_threads
from tierserve.backends.torch_backend import load_torch
from tierserve.backends.triton.startup import start_checked
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout
from tierserve.model.ladder import Ladder

log = logging.getLogger(__name__)

MAX_OUTPUTS = 256
GPU_ROWS = 8192
CPU_ROWS = 512
OLDEST_CARD = (8, 0)  # the first with bfloat16 products and asynchronous copies

Loader = Callable[[Sequence[tuple[Network, Setup]], KVLayout], Backends]


def choose_backends(
    ladder: Ladder, *, device: str, backend: str, threads: int | None, kv_cache_mb: float | None, page_rows: int = 0
) -> Backends:
    """Whatever cannot run or does not fit is refused before any weights load."""
    return build_backends(ladder, choose_setup(ladder, device, threads, kv_cache_mb, page_rows), backend)


def choose_device(device: str) -> str:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, device).is_available():
        raise TierserveError(f"PyTorch finds no {device} device here: use --device cpu.")
    return device


def choose_setup(
    ladder: Ladder, device: str, threads: int | None, kv_cache_mb: float | None, page_rows: int = 0
) -> Setup:
    """The setup of the top rung. `build_backends` derives the others' from it."""
    device, page_rows = choose_device(device), max(page_rows, MAX_OUTPUTS)  # each run of a step needs a page row
    given = None if kv_cache_mb is None else memory_budget.given_frames(ladder, kv_cache_mb)
    if device == "cuda":
        rows, (free, _) = GPU_ROWS, torch.cuda.mem_get_info()
        frames = memory_budget.gpu_frames(ladder, rows, MAX_OUTPUTS, page_rows, free, given)
    else:
        rows = CPU_ROWS
        frames = memory_budget.cpu_frames(ladder, memory_budget.memory_limit(), memory_budget.swap_bytes(), given)
    threads, top = threads or available_threads(), ladder.rungs[-1]
    sampled_ids = _sampled_ids(ladder, -1)
    return Setup(torch.device(device), top.dtype, threads, frames, rows, MAX_OUTPUTS, sampled_ids, page_rows=page_rows)


def build_backends(ladder: Ladder, setup: Setup, name: str) -> Backends:
    """Each rung gets `setup` with its own dtype, sampled ids and longest sequence."""
    load = _loader(setup, name)
    layout, rungs = ladder.kv_layout(setup.pages), []
    for index, (rung, paging) in enumerate(zip(ladder.rungs, layout.pagings, strict=True)):
        tokens = layout.frames * len(paging.offsets) * PAGE_TOKENS // rung.model.spec.tiers[0].kv_heads
        own = replace(setup, dtype=rung.dtype, sampled_ids=_sampled_ids(ladder, index), most_tokens=tokens)
        rungs.append((describe(rung.model), own))
    return load(rungs, layout)


def _loader(setup: Setup, name: str) -> Loader:
    if name == "native" and setup.device.type != "cpu":
        raise TierserveError("The native back end runs on a CPU: add --device cpu.")
    if name == "triton" and find_spec("triton") is None:
        raise TierserveError("Triton is not installed: run pip install triton, or leave out --backend triton.")
    if name in ("auto", "native") and setup.device.type == "cpu":
        try:
            from tierserve.backends.native.backend import load_native
        except ImportError as error:
            advice = "Install a C++17 compiler, then install tierserve again."
            if name == "native":
                raise TierserveError(f"The native kernels were not built. {advice}") from error
            log.warning("The native kernels were not built, so this is the slow path (torch). %s", advice)
        else:
            torch.set_num_threads(1)  # PyTorch's threads would compete with the kernels' own for the cores
            return load_native
    torch.set_num_threads(setup.threads)
    wanted = name == "triton" or (name == "auto" and setup.device.type == "cuda")
    if wanted and setup.device.type == "cuda" and (capability := torch.cuda.get_device_capability()) < OLDEST_CARD:
        card = f"The Triton kernels need an sm_80 card (A100, RTX 30) or later, and {torch.cuda.get_device_name()} is "
        card += "sm_{}{}".format(*capability)
        if name == "triton":
            raise TierserveError(f"{card}: use --backend torch or --device cpu.")
        log.warning("%s, so this is the slow path (torch). --device cpu may be faster.", card)
        return load_torch
    return start_checked if wanted else load_torch


def _sampled_ids(ladder: Ladder, rung: int) -> int:
    return min(ladder.top.vocabulary.size, ladder.rungs[rung].model.spec.vocab_size)
