"""`backends.sampling.sample` without its sort: one program per row, and a few passes over the logits.

The sample is the best noisy score among the ids that are kept, and those are the ids above some cut.
So the cut of top-p need not be found. Take the best noisy score of all; if the mass above it shows
that it is kept, it is the sample; if not, the cut lies above it, so look again there.
"""

import triton
import triton.language as tl

from tierserve.backends import sampling

NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
SETTING_FIELDS = tl.constexpr(6)  # temperature, top_k, top_p, min_p, and the key's low and high words
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _scramble(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _gumbel_noise(ids: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    words = _scramble(_scramble(ids.to(tl.uint32) ^ low) + high)
    return -tl.log(-tl.log(((words >> 9).to(tl.float32) + 0.5) * (1 / 8388608)))


@triton.jit
def _scores(logits: tl.tensor, ids: tl.tensor, count: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor) -> tl.tensor:
    return (tl.load(logits + ids, ids < count, other=float("-inf")) - peak) * inverse_temp


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The lowest id among the highest values. It is a valid id even if the values are NaN."""
    return tl.min(tl.where(values == tl.max(values), ids, count - 1))


@triton.jit
def _kth_score(
    logits: tl.tensor, count: tl.tensor, peak: tl.tensor, inverse_temp: tl.tensor, k: tl.tensor, IDS: tl.constexpr
) -> tl.tensor:
    """A cut that keeps the best k and their ties, by bisection over the bits of a score's magnitude."""
    low = tl.full((), 0, tl.int32)
    high = tl.full((), INFINITY_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        cut = -middle.to(tl.float32, bitcast=True)
        above = tl.full((IDS,), 0, tl.int32)
        for first in range(0, count, IDS):
            above += (_scores(logits, first + tl.arange(0, IDS), count, peak, inverse_temp) >= cut).to(tl.int32)
        kept = tl.sum(above)
        low = tl.where(kept < k, middle + 1, tl.where(kept == k, middle, low))
        high = tl.where(kept < k, high, middle)
    return -high.to(tl.float32, bitcast=True)


@triton.jit
def _mass_split(
    logits: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    inverse_temp: tl.tensor,
    score: tl.tensor,
    cut: tl.tensor,
    IDS: tl.constexpr,
) -> tl.tensor:
    """Of the probability at or above `cut`, the share that lies strictly above `score`."""
    above, kept = tl.full((IDS,), 0, tl.float32), tl.full((IDS,), 0, tl.float32)
    for first in range(0, count, IDS):
        scores = _scores(logits, first + tl.arange(0, IDS), count, peak, inverse_temp)
        weights = tl.exp(scores)
        above += tl.where(scores > score, weights, 0.0)
        kept += tl.where(scores >= cut, weights, 0.0)
    return tl.sum(above) / tl.sum(kept)


@triton.jit(do_not_specialize=["pitch", "count"], do_not_specialize_on_alignment=["logits"])
def sample_rows(
    logits: tl.tensor, settings: tl.tensor, chosen: tl.tensor, pitch: tl.tensor, count: tl.tensor, IDS: tl.constexpr
) -> None:
    """Picks one of the first `count` ids of each row. `settings` holds each field's 32 bits as an int32."""
    logits += tl.program_id(0).to(tl.int64) * pitch
    settings += tl.program_id(0) * SETTING_FIELDS
    best, best_ids = tl.full((IDS,), float("-inf"), tl.float32), tl.full((IDS,), 0, tl.int32)
    for first in range(0, count, IDS):
        ids = first + tl.arange(0, IDS)
        values = tl.load(logits + ids, ids < count, other=float("-inf"))
        values = tl.where(values == values, values, float("inf"))  # so that a NaN shows in the peak
        best, best_ids = tl.maximum(values, best), tl.where(values > best, ids, best_ids)
    peak = tl.max(best)
    finite = tl.abs(peak) < float("inf")
    winner = tl.where(finite, _first_best(best, best_ids, count), NOT_FINITE)

    temperature = tl.load(settings).to(tl.float32, bitcast=True)
    if finite & (temperature > 0):
        inverse_temp = 1 / temperature
        top_k, top_p = tl.load(settings + 1), tl.load(settings + 2).to(tl.float32, bitcast=True)
        low, high = tl.load(settings + 4).to(tl.uint32, bitcast=True), tl.load(settings + 5).to(tl.uint32, bitcast=True)
        kth = tl.full((), float("-inf"), tl.float32)
        if (top_k > 0) & (top_k < count):
            kth = _kth_score(logits, count, peak, inverse_temp, top_k, IDS)
        floor, min_p = kth, tl.load(settings + 3).to(tl.float32, bitcast=True)
        if min_p > 0:
            floor = tl.maximum(kth, tl.log(min_p))
        rejected = tl.full((), float("-inf"), tl.float32)
        searching = temperature > 0
        while searching:
            best, best_ids = tl.full((IDS,), float("-inf"), tl.float32), tl.full((IDS,), 0, tl.int32)
            for first in range(0, count, IDS):
                ids = first + tl.arange(0, IDS)
                scores = _scores(logits, ids, count, peak, inverse_temp)
                noisy = scores + _gumbel_noise(ids, low, high)
                better = (scores >= floor) & (scores > rejected) & (noisy > best)
                best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
            winner = _first_best(best, best_ids, count)
            score = _scores(logits, winner, count, peak, inverse_temp)
            searching = (top_p < 1) & (score < 0) & (score > rejected)  # the third test ensures that the loop ends
            if searching:
                searching = _mass_split(logits, count, peak, inverse_temp, score, kth, IDS) >= top_p
            rejected = score
    tl.store(chosen + tl.program_id(0), winner.to(tl.int64))
