"""The two sides of model FLOPs utilisation (MFU): what a step must compute, and what a device can."""

import time
from collections.abc import Sequence
from functools import cache

import torch

from tierserve.model.spec import Spec
from tierserve.model.tensor_shapes import tier_parameters
from tierserve_train.config import System
from tierserve_train.learning.world import World

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by the start of the device's name. The first match counts.
CARDS = {
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H100": 989,
    "NVIDIA H200": 989,
    "NVIDIA A100": 312,
    "NVIDIA L40S": 362,
}


def token_flops(spec: Spec, sizes: Sequence[int], seq_len: int) -> int:
    """For one token of a step that trains `sizes`: six for each weight that multiplies it, and causal attention.

    Recomputation and teachers are not the model's own work, and do not count.
    """
    tiers = [tier for tier in spec.tiers if tier.size in sizes]
    trunks = sum(
        tier_parameters(spec, tier) - 2 * spec.vocab_size * tier.width + spec.n_layers * seq_len * tier.width
        for tier in (tiers if spec.type == "dense" else tiers[-1:])
    )
    return 6 * (trunks + sum(spec.vocab_size * tier.width for tier in tiers))


def peak_flops(world: World, system: System) -> float:
    """One rank's peak FLOP/s: from the recipe, or the data sheet, or else a large matrix product."""
    if system.peak_tflops:
        return system.peak_tflops * 1e12
    if world.device.type == "cuda" and world.dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(world.device)
        if known := [tflops for card, tflops in CARDS.items() if name.startswith(card)]:
            return known[0] * 1e12
    return product_flops(world.device, world.dtype)


@cache
def product_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product, as the best of a few tries."""
    side = 8192 if device.type == "cuda" else 768
    x, seconds = torch.rand(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype), []
    for _ in range(5):
        start = time.perf_counter()
        float((x @ x)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
