"""The least that a step must read and compute, if each of its runs reads out one row."""

from collections.abc import Sequence
from typing import NamedTuple

from tierserve.model.blocks import Network
from tierserve.model.kv_layout import value_bytes
from tierserve.model.ladder import WEIGHT_BYTES
from tierserve.model.lineup import DType


class Run(NamedTuple):
    tier: int
    start: int
    length: int


def weight_bytes(network: Network, runs: Sequence[Run], dtype: DType) -> int:
    tiers = {run.tier for run in runs}
    return int(
        sum(
            block.size * WEIGHT_BYTES[matrix.held_as(dtype)]
            for matrix in (*network.trunk, network.readout)
            for block in matrix.blocks
            if tiers.intersection(block.tiers)
        )
    )


def step_bytes(network: Network, runs: Sequence[Run], dtype: DType) -> int:
    """The weights and the KV cache."""
    spec = network.spec
    values = sum(spec.kv_values(spec.tiers[run.tier]) * run.start for run in runs)
    return weight_bytes(network, runs, dtype) + values * value_bytes(dtype)


def operations(network: Network, runs: Sequence[Run]) -> int:
    """Multiplications and additions in the matrices and in causal attention."""
    spec, products = network.spec, 0
    for run in set(runs):
        trunk = sum(block.size for matrix in network.trunk for block in matrix.blocks if run.tier in block.tiers)
        readout = sum(block.size for block in network.readout.blocks if run.tier in block.tiers)
        pairs = run.length * run.start + run.length * (run.length + 1) // 2
        attention = 2 * pairs * spec.n_layers * spec.tiers[run.tier].heads * spec.head_dim
        products += runs.count(run) * (run.length * trunk + readout + attention)
    return 2 * products
