"""Sampling by Gumbel noise from a counter, in plain PyTorch: the definition that the kernels follow.

The noise depends only on (seed, choice, position, id). A seeded text therefore survives batching and
preemption, and a draft is right exactly when it equals the served tier's own sample.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tierserve.backends.batch import SamplingBatch

NOT_FINITE = -1  # the sample of a row whose logits hold a NaN or +inf, or nothing but -inf
LOW_32 = 0xFFFF_FFFF
KEY_STEP = np.uint64(0x9E3779B97F4A7C15)  # from one position to the next


def noise_keys(seeds: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A Weyl sequence, whose step of 2⁶⁴/φ changes both halves of the key."""
    return seeds.view(np.uint64) + positions.view(np.uint64) * KEY_STEP


def _scramble(words: Tensor) -> Tensor:
    """The finaliser of MurmurHash3, on 32-bit words held in int64."""
    words = ((words ^ (words >> 16)) * 0x85EBCA6B) & LOW_32
    words = ((words ^ (words >> 13)) * 0xC2B2AE35) & LOW_32
    return words ^ (words >> 16)


def gumbel_noise(keys: Tensor, ids: int) -> Tensor:
    low, high = keys[:, None] & LOW_32, (keys[:, None] >> 32) & LOW_32
    words = _scramble((_scramble(torch.arange(ids, device=keys.device) ^ low) + high) & LOW_32)
    uniform = ((words >> 9).float() + 0.5) / 2**23  # exact in float32, and never 0 or 1
    return -torch.log(-torch.log(uniform))


def sample(logits: Tensor, draws: SamplingBatch) -> Tensor:
    """Temperature, then top-k, then top-p of what is left, and min-p. Ids that tie at a cutoff are all kept."""
    peaks, likeliest = logits.max(-1)
    ids = _draw(logits - peaks[:, None], draws) if draws.temperature.any() else likeliest
    return ids.masked_fill_(~peaks.isfinite(), NOT_FINITE)


def _draw(logits: Tensor, draws: SamplingBatch) -> Tensor:
    """The caller has shifted each row so that its highest logit is 0."""
    temperature, top_k, top_p, min_p = (
        torch.from_numpy(setting).to(logits.device)[:, None]
        for setting in (draws.temperature, draws.top_k, draws.top_p, draws.min_p)
    )
    ids = logits.shape[1]
    scores = logits / temperature.masked_fill(temperature == 0, 1)
    floor = min_p.log()
    if draws.top_k.any() or (draws.top_p < 1).any():
        ranked = scores.sort(-1, descending=True).values
        kth = ranked.gather(1, top_k.masked_fill(top_k == 0, ids).clamp(max=ids).long() - 1)
        shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(-1)
        needed = ((shares.cumsum(-1) - shares < top_p) | (top_p >= 1)).sum(-1, keepdim=True)
        floor = floor.maximum(kth).maximum(ranked.gather(1, needed.clamp(min=1) - 1))
    noise = gumbel_noise(torch.from_numpy(draws.keys.view(np.int64)).to(logits.device), ids)
    return (scores + noise * (temperature > 0)).masked_fill(scores < floor, -torch.inf).argmax(-1)
