"""The staircase product against cuBLAS, which needs a launch per block and so a graph per mix of tiers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from timeit import timeit

import numpy as np
import torch
import triton.testing

from tierserve.backends.batch import stairs
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.kernels.matmul import staircase_matmul
from tierserve.backends.triton.launch import Launch
from tierserve.model.blocks import Matrix, Network


def measure(network: Network, backend: TritonBackend, counts: Sequence[int]) -> Iterator[tuple[str, float]]:
    """Microseconds for the four products of a layer at the top tier, averaged over all layers, each side in a graph."""
    tiers = len(network.spec.tiers)
    for rows in counts:
        recording = backend.recordings[rows]
        recording.step["row_stairs"].copy_(torch.from_numpy(stairs(np.full(rows, tiers - 1, np.int32), tiers)))
        ours = [launch for launch in recording.trunk if launch.kernel is staircase_matmul]
        theirs = [call for pair in zip(network.trunk, ours, strict=True) for call in _cublas(backend, *pair)]
        yield f"triton_us_at_{rows}_rows", _microseconds(ours) / len(network.layers)
        yield f"cublas_us_at_{rows}_rows", _microseconds(theirs) / len(network.layers)


def _cublas(backend: TritonBackend, matrix: Matrix, ours: Launch) -> list[Callable[[], object]]:
    """It is spared the SwiGLU, which our product includes."""
    packed = backend.memory.weights.matrix(matrix)
    x = ours.arguments["x"].normal_()
    y = backend.memory.activation("records", (len(x), matrix.outputs))
    blocks = packed.values.split([(block.stop - block.start) * block.inputs for block in packed.shape])
    return [
        partial(torch.mm, x[:, : block.inputs], values.view(-1, block.inputs).T, out=y[:, block.start : block.stop])
        for block, values in zip(packed.shape, blocks, strict=True)
    ]


def _microseconds(calls: Sequence[Callable[[], object]]) -> float:
    if not torch.cuda.is_available():
        return 1e6 * timeit(lambda: [call() for call in calls], number=1)
    milliseconds = triton.testing.do_bench_cudagraph(lambda: [call() for call in calls], rep=30, return_mode="median")
    return 1000 * float(milliseconds)
