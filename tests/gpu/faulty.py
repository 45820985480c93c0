"""A launch whose Triton kernels fault, in a module that the engine's process can import."""

from dataclasses import dataclass

from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.backend import TritonBackend
from tierserve.engine.launch import Launch


def illegal_access(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def poison(patch):
    """As on a card, nothing works on the device once the kernel has faulted."""

    def forward(*_):
        patch(TorchBackend, "__init__", illegal_access)
        illegal_access()

    patch(TritonBackend, "forward", forward)


@dataclass(frozen=True)
class FaultyLaunch(Launch):
    def __call__(self):
        poison(setattr)
        return super().__call__()
