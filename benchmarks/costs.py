"""The least that a step must read and compute, if each of its runs reads out one row."""

from collections.abc import Iterator, Sequence

from benchmarks.direct import Run
from tierserve.model.blocks import Block, Network
from tierserve.model.kv_layout import value_bytes
from tierserve.model.ladder import WEIGHT_BYTES
from tierserve.model.lineup import DType


def weight_bytes(network: Network, runs: Sequence[Run], dtype: DType) -> int:
    tiers = {run.tier for run in runs}
    blocks = [*_trunk(network), *network.readout.blocks]
    return WEIGHT_BYTES[dtype] * sum(_size(block) for block in blocks if tiers.intersection(block.tiers))


def step_bytes(network: Network, runs: Sequence[Run], dtype: DType) -> int:
    """The weights and the KV cache."""
    spec = network.spec
    values = sum(spec.kv_values(spec.tiers[run.tier]) * run.start for run in runs)
    return weight_bytes(network, runs, dtype) + values * value_bytes(dtype)


def operations(network: Network, runs: Sequence[Run]) -> int:
    """Multiplications and additions in the matrices and in causal attention."""
    spec, products = network.spec, 0
    for run in set(runs):
        trunk = sum(_size(block) for block in _trunk(network) if run.tier in block.tiers)
        readout = sum(_size(block) for block in network.readout.blocks if run.tier in block.tiers)
        pairs = run.length * run.start + run.length * (run.length + 1) // 2
        attention = 2 * pairs * spec.n_layers * spec.tiers[run.tier].heads * spec.head_dim
        products += runs.count(run) * (run.length * trunk + readout + attention)
    return 2 * products


def _trunk(network: Network) -> Iterator[Block]:
    for layer in network.layers:
        for matrix in (layer.qkv, layer.out, layer.up, layer.down):
            yield from matrix.blocks


def _size(block: Block) -> int:
    return (block.stop - block.start) * block.inputs
