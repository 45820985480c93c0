"""Causal attention over the paged cache, with the output gate. One kernel serves decode and prefill."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tierserve.backends.triton import descriptor
from tierserve.backends.triton.kernels.hardware import dot
from tierserve.backends.triton.kernels.rotary import PAGE

PIECE_FIELDS = tl.constexpr(descriptor.PIECE_FIELDS)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a split which sees no key gives zeros and not NaN


@triton.jit(do_not_specialize=["window"])
def paged_attention(
    queries: tl.tensor,
    gates: tl.tensor,
    cache: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    pieces: tl.tensor,
    piece_count: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    record_pitch: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (KV heads, pieces, splits). A piece is the rows of a run whose queries fill one tile.

    With SPLIT, a program takes a share of the context, and `merge_splits` finishes the work.
    `scale` is for powers of 2, not of e. Keys before the `window` of a piece's first row are never read.
    """
    if DEPENDENT:
        gdc_launch_dependents()
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    split, splits = tl.program_id(2), tl.num_programs(2)
    lanes, features = tl.arange(0, QUERIES), tl.arange(0, FEATURES)[None, :]
    tokens, members = lanes // GROUP, lanes % GROUP
    heads = kv_head * GROUP + members
    for index in range(tl.program_id(1), tl.load(piece_count), tl.num_programs(1)):
        piece = pieces + index * PIECE_FIELDS
        rows, length, position = tl.load(piece) + tokens, tl.load(piece + 1), tl.load(positions + tl.load(piece))
        table = pages + (tl.load(piece + 2) * kv_heads + kv_head) * blocks
        if kv_head < tl.load(piece + 3):
            start, stop = tl.maximum(position + 1 - window, 0) // PAGE * PAGE, position + length
            if SPLIT:
                share = (stop - start + splits * KEYS - 1) // (splits * KEYS) * KEYS
                start, stop = start + split * share, tl.minimum(stop, start + (split + 1) * share)
            mask = (tokens < length)[:, None] & (features < HEAD)
            offsets = (rows * pitch + heads * HEAD)[:, None] + features
            if DEPENDENT:
                gdc_wait()

            q = tl.load(queries + offsets, mask, other=0.0)
            peak = tl.full((QUERIES,), NO_SCORE, tl.float32)
            mass = tl.full((QUERIES,), 0, tl.float32)
            total = tl.full((QUERIES, FEATURES), 0, tl.float32)
            for first in range(start, stop, KEYS):
                keys = first + tl.arange(0, KEYS)
                page = tl.load(table + keys // PAGE, keys < stop, other=0).to(tl.int64)
                slots = cache + ((page * 2 * PAGE + keys % PAGE) * HEAD)[:, None] + features
                stored = (keys < stop)[:, None] & (features < HEAD)
                k, v = tl.load(slots, stored, other=0.0), tl.load(slots + PAGE * HEAD, stored, other=0.0)
                scores = dot(q, tl.trans(k), tl.full((QUERIES, KEYS), 0, tl.float32))
                # A key after the query is at a huge distance, as an unsigned number.
                distances = ((position + tokens)[:, None] - keys[None, :]).to(tl.uint32)
                scores = tl.where(distances < window.to(tl.uint32), scores * scale, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                total = dot(weights.to(v.dtype), v, total * decay[:, None])
                peak, mass = new_peak, mass * decay + tl.sum(weights, 1)

            if SPLIT:
                entries = (rows * kv_heads * GROUP + heads) * splits + split
                tl.store(partials + entries[:, None] * HEAD + features, total, mask)
                tl.store(statistics + entries * 2, peak, tokens < length)
                tl.store(statistics + entries * 2 + 1, mass, tokens < length)
            else:
                total /= mass[:, None]
                if GATED:
                    gate = gates + (rows * record_pitch + kv_head * RECORD + members * HEAD)[:, None] + features
                    total /= 1 + tl.exp(-tl.load(gate, mask, other=0.0).to(tl.float32))
                tl.store(y + offsets, total.to(y.dtype.element_ty), mask)
    if DEPENDENT:
        gdc_wait()


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials: tl.tensor,
    statistics: tl.tensor,
    gates: tl.tensor,
    y: tl.tensor,
    row_heads: tl.tensor,
    row_count: tl.tensor,
    record_pitch: tl.tensor,
    pitch: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    GROUP: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (query heads, rows)."""
    if DEPENDENT:
        gdc_launch_dependents()
    head, row = tl.program_id(0), tl.program_id(1)
    live = head // GROUP < tl.load(row_heads + row, row < tl.load(row_count), other=0)
    if DEPENDENT:
        gdc_wait()
    if live:
        features, lanes = tl.arange(0, FEATURES)[None, :], tl.arange(0, MAX_SPLITS)[:, None]
        entries = (row * tl.num_programs(0) + head) * splits + lanes
        peaks = tl.load(statistics + entries * 2, lanes < splits, other=NO_SCORE)
        masses = tl.load(statistics + entries * 2 + 1, lanes < splits, other=0.0)
        totals = tl.load(partials + entries * HEAD + features, (lanes < splits) & (features < HEAD), other=0.0)
        if GATED:
            gate = gates + row * record_pitch + head // GROUP * RECORD + head % GROUP * HEAD + features
            totals /= 1 + tl.exp(-tl.load(gate, features < HEAD, other=0.0).to(tl.float32))
        weights = tl.exp2(peaks - tl.max(peaks, 0, keep_dims=True))
        total = tl.sum(totals * weights, 0, keep_dims=True) / tl.sum(masses * weights, 0, keep_dims=True)
        tl.store(y + row * pitch + head * HEAD + features, total.to(y.dtype.element_ty), features < HEAD)
