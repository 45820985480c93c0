"""Turns `auto` into a device, a dtype, a KV pool and a back end."""

import logging

import torch

from tierserve.backends.base import Backend, DType, Setup, page_bytes
from tierserve.backends.batch import PAGE_TOKENS
from tierserve.backends.threads import available_threads
from tierserve.backends.torch_backend import TorchBackend
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network
from tierserve.model.spec import Spec

log = logging.getLogger(__name__)

MAX_OUTPUTS = 256
CPU_POOL_MB = 2048
CPU_POOL_CONTEXTS = 256


def choose_setup(
    network: Network, sampled_ids: int, device: str, dtype: DType | None, threads: int | None, kv_cache_mb: float | None
) -> Setup:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, device).is_available():
        raise TierserveError(f"PyTorch finds no {device} device here: use --device cpu.")
    dtype = dtype or "bfloat16"
    pages = _pages(network.spec, dtype, kv_cache_mb)
    max_rows = 8192 if device == "cuda" else 512
    return Setup(torch.device(device), dtype, threads or available_threads(), pages, max_rows, MAX_OUTPUTS, sampled_ids)


def _pages(spec: Spec, dtype: DType, kv_cache_mb: float | None) -> int:
    size, heads = page_bytes(spec, dtype), spec.tiers[-1].kv_heads
    if kv_cache_mb is None:
        return min(CPU_POOL_MB * 2**20 // size, CPU_POOL_CONTEXTS * heads * -(-spec.seq_len // PAGE_TOKENS))
    if kv_cache_mb * 2**20 < heads * size:
        raise TierserveError(f"--kv-cache-mb {kv_cache_mb:g} holds no token: give {heads * size / 2**20:.2f} or more.")
    return int(kv_cache_mb * 2**20 // size)


def build_backend(network: Network, setup: Setup, name: str) -> Backend:
    if name == "native" and setup.device.type != "cpu":
        raise TierserveError("The native back end runs on a CPU: add --device cpu.")
    if name == "triton" or (name == "auto" and setup.device.type == "cuda"):
        from tierserve.backends.triton.backend import TritonBackend

        return TritonBackend(network, setup)
    if name != "torch" and setup.device.type == "cpu":
        try:
            from tierserve.backends.native.backend import NativeBackend
        except ImportError as error:
            advice = "Install a C++17 compiler, then install tierserve again."
            if name == "native":
                raise TierserveError(f"The native kernels were not built. {advice}") from error
            log.warning("The native kernels were not built, so this is the slow path (torch). %s", advice)
        else:
            torch.set_num_threads(1)  # a second pool would fight the kernels' own for the cores
            return NativeBackend(network, setup)
    if setup.dtype == "int8":
        raise TierserveError("int8 needs the native back end on a CPU: use --dtype bfloat16.")
    torch.set_num_threads(setup.threads)
    return TorchBackend(network, setup)
