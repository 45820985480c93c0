"""Turns `auto` into a device, a dtype, a KV pool and a back end."""

import logging
from importlib.util import find_spec

import torch

from tierserve.backends import fit
from tierserve.backends.base import Backend, DType, Setup
from tierserve.backends.threads import available_threads
from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.startup import start_checked
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network

log = logging.getLogger(__name__)

MAX_OUTPUTS = 256
GPU_ROWS = 8192
CPU_ROWS = 512


def choose_setup(
    network: Network, sampled_ids: int, device: str, dtype: DType | None, threads: int | None, kv_cache_mb: float | None
) -> Setup:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, device).is_available():
        raise TierserveError(f"PyTorch finds no {device} device here: use --device cpu.")
    dtype = dtype or "bfloat16"
    if dtype == "int8" and device != "cpu":
        raise TierserveError(f"int8 runs on a CPU only: on {device} use --dtype bfloat16, or add --device cpu.")
    given = None if kv_cache_mb is None else fit.given_pages(network.spec, dtype, kv_cache_mb)
    if device == "cuda":
        rows, (free, _) = GPU_ROWS, torch.cuda.mem_get_info()
        pages = fit.gpu_pages(network, dtype, fit.activation_bytes(network, dtype, rows, MAX_OUTPUTS), free, given)
    else:
        rows, pages = CPU_ROWS, given or fit.cpu_pages(network, dtype, fit.memory_limit())
    return Setup(torch.device(device), dtype, threads or available_threads(), pages, rows, MAX_OUTPUTS, sampled_ids)


def build_backend(network: Network, setup: Setup, name: str) -> Backend:
    if name == "native" and setup.device.type != "cpu":
        raise TierserveError("The native back end runs on a CPU: add --device cpu.")
    if name == "triton" and find_spec("triton") is None:
        raise TierserveError("Triton is not installed: run pip install triton, or leave out --backend triton.")
    if name in ("auto", "native") and setup.device.type == "cpu":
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
    if name == "triton" or (name == "auto" and setup.device.type == "cuda"):
        return start_checked(network, setup)
    return TorchBackend(network, setup)
