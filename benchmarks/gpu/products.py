"""The staircase product against cuBLAS, which needs a launch per block and so a graph per mix of tiers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton.testing

from tierserve.backends.batch import stairs
from tierserve.backends.triton.backend import TritonBackend
from tierserve.backends.triton.kernels.matmul import staircase_matmul
from tierserve.backends.triton.launch import Launch
from tierserve.model.blocks import Matrix, Network

ROWS = (1, 256, 2048, 8192)


def measure(network: Network, backend: TritonBackend) -> dict[int, dict[str, float]]:
    """Microseconds for the four products of a layer at the top tier, averaged over all layers, each side in a graph."""
    matrices = [matrix for layer in network.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
    tiers, figures = len(network.spec.tiers), {}
    for rows in ROWS:
        recording = backend.recordings[rows]
        recording.step["row_stairs"].copy_(torch.from_numpy(stairs(np.full(rows, tiers - 1, np.int32), tiers)))
        ours = [launch for launch in recording.trunk if launch.kernel is staircase_matmul]
        theirs = [call for pair in zip(matrices, ours, strict=True) for call in _cublas(backend, *pair)]
        figures[rows] = {
            "triton_us": _microseconds(ours) / len(network.layers),
            "cublas_us": _microseconds(theirs) / len(network.layers),
        }
    return figures


def _cublas(backend: TritonBackend, matrix: Matrix, ours: Launch) -> list[Callable[[], object]]:
    """It is spared the SwiGLU, which our product includes."""
    packed = backend.memory.weights.matrix(matrix)
    x = ours.arguments["x"].normal_()
    y = backend.memory.activation("records", (len(x), matrix.outputs))
    blocks = packed.values.split([(stop - start) * inputs for *_, start, stop, inputs in packed.shape])
    return [
        partial(torch.mm, x[:, :inputs], block.view(-1, inputs).T, out=y[:, start:stop])
        for (*_, start, stop, inputs), block in zip(packed.shape, blocks, strict=True)
    ]


def _microseconds(calls: Sequence[Callable[[], object]]) -> float:
    milliseconds = triton.testing.do_bench_cudagraph(lambda: [call() for call in calls], rep=30, return_mode="median")
    return 1000 * float(milliseconds)
