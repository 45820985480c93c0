"""From the records of the qkv product to what attention reads: head norm, rotation and the KV store."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tierserve.model.kv_layout import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
LARGEST_VALUE = tl.constexpr(3e38)  # a value below this stays finite in bfloat16


@triton.jit
def _rotate_head(
    source: tl.tensor,
    target: tl.tensor,
    gains: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    NORM: tl.constexpr,
    CENTRE: tl.constexpr,
) -> None:
    """The pointers are to the first half of each head, whose features pair with the second half's."""
    low = tl.load(source, mask, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask, other=0.0).to(tl.float32)
    if NORM:
        low_gain, high_gain = tl.load(gains, mask, other=0.0), tl.load(gains + HALF, mask, other=0.0)
        if CENTRE:
            mean = tl.sum(low + high, 1, keep_dims=True) / (2 * HALF)
            low, high = tl.where(mask, low - mean, 0.0), tl.where(mask, high - mean, 0.0)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * scale * low_gain, high * scale * high_gain
    tl.store(target, (low * cos - high * sin).to(target.dtype.element_ty), mask)
    tl.store(target + HALF, (high * cos + low * sin).to(target.dtype.element_ty), mask)


@triton.jit
def rotate_and_store(
    records: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    angle_rows: tl.tensor,
    row_heads: tl.tensor,
    page_rows: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    row_count: tl.tensor,
    record_pitch: tl.tensor,
    query_pitch: tl.tensor,
    eps: tl.tensor,
    RECORDS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    RECORD: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    NORM: tl.constexpr,
    CENTRE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (records, GROUP + 2): a program does one query, or the key, or the value, of RECORDS records."""
    if DEPENDENT:
        gdc_launch_dependents()
    HALF: tl.constexpr = HEAD // 2
    indices = tl.program_id(0) * RECORDS + tl.arange(0, RECORDS)
    rows, heads, part = indices // KV_HEADS, indices % KV_HEADS, tl.program_id(1)
    live = heads < tl.load(row_heads + rows, rows < tl.load(row_count), other=0)
    position = tl.load(positions + rows, live, other=0)
    table = pages + (tl.load(page_rows + rows, live, other=0) * KV_HEADS + heads) * blocks
    page = tl.load(table + position // PAGE, live, other=0).to(tl.int64)
    rows, heads, position, page = rows[:, None], heads[:, None], position[:, None], page[:, None]
    features = tl.arange(0, FEATURES // 2)[None, :]
    mask = live[:, None] & (features < HALF)
    angles += tl.load(angle_rows + rows, live[:, None], other=0) * HEAD + features
    cos, sin = tl.load(angles, mask, other=0.0), tl.load(angles + HALF, mask, other=0.0)
    source = records + rows * record_pitch + heads * RECORD + part * HEAD + features
    key = cache + (page * 2 * PAGE + position % PAGE) * HEAD + features
    if DEPENDENT:
        gdc_wait()

    if part < GROUP:
        offsets = (heads * GROUP + part) * HEAD + features
        query = queries + rows * query_pitch + offsets
        _rotate_head(source, query, q_gain + offsets, cos, sin, mask, eps, HALF, NORM, CENTRE)
    else:
        # A stored value must be finite: earlier rows of the run multiply it by a weight of zero, and their KV may be
        # cached for other requests. So a value that is not finite is stored as zero, and its key as NaN. That reaches
        # only the queries that attend to this position.
        value = source + (GROUP + 1 - part) * HEAD
        low, high = tl.load(value, mask, other=0.0), tl.load(value + HALF, mask, other=0.0)
        finite = (tl.abs(low.to(tl.float32)) < LARGEST_VALUE) & (tl.abs(high.to(tl.float32)) < LARGEST_VALUE)
        if part == GROUP:
            marked = tl.where(finite, cos, float("nan"))
            _rotate_head(source, key, k_gain + heads * HEAD + features, marked, sin, mask, eps, HALF, NORM, CENTRE)
        else:
            tl.store(key + PAGE * HEAD, tl.where(finite, low, 0.0).to(low.dtype), mask)
            tl.store(key + PAGE * HEAD + HALF, tl.where(finite, high, 0.0).to(low.dtype), mask)
