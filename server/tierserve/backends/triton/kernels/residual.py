"""The kernels that touch the residual stream, which is float32 whatever the weights are."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def embed(
    table: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    carried: tl.tensor,
    previous: tl.tensor,
    row_count: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < tl.load(row_count)
    sources = tl.load(carried + rows, live, other=-1)
    given = tl.load(tokens + rows, live, other=0).to(tl.int64)
    sampled = tl.maximum(tl.load(previous + sources, sources >= 0, other=0), 0)  # NOT_FINITE is read as id 0
    ids = tl.where(sources >= 0, sampled, given)
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, :]
    mask = live[:, None] & (features < width)
    vectors = tl.load(table + ids[:, None] * width + features, mask)
    tl.store(x + rows[:, None] * pitch + features, vectors.to(tl.float32) * scale, mask)


@triton.jit
def add_and_norm(
    x: tl.tensor,
    branch: tl.tensor,
    summed: tl.tensor,
    y: tl.tensor,
    gains: tl.tensor,
    spans: tl.tensor,
    tiers: tl.tensor,
    sources: tl.tensor,
    row_count: tl.tensor,
    pitch: tl.tensor,
    split_pitch: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLITS: tl.constexpr,
    CENTRE: tl.constexpr,
    KEEP: tl.constexpr,
    GATHER: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Adds the SPLITS planes of `branch` to `x`, and normalises one span of the sum. The grid is (rows, spans).

    With KEEP the sum goes to `summed`, not back to `x`: a span's statistics may cover its neighbours.
    With GATHER, row i of `y` comes from row `sources[i]`.
    """
    if DEPENDENT:
        gdc_launch_dependents()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < tl.load(row_count)
    tier = tl.load(tiers + rows, live, other=0)
    span = spans + (tier * tl.num_programs(1) + tl.program_id(1)) * 3  # empty where the tier has fewer
    stats_start = tl.load(span)[:, None] // ALIGN * ALIGN
    start = tl.load(span + 1)[:, None] // ALIGN * ALIGN
    stop = tl.load(span + 2)[:, None] // ALIGN * ALIGN
    features = stats_start + tl.arange(0, FEATURES)[None, :]
    counted = live[:, None] & (features < stop)
    written = counted & (features >= start)
    gain = tl.load(gains + tier[:, None] * pitch + features, written)
    source = (tl.load(sources + rows, live, other=0) if GATHER else rows)[:, None] * pitch + features
    if DEPENDENT:
        gdc_wait()

    values = tl.load(x + source, counted, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        values += tl.load(branch + split * split_pitch + source, counted, other=0.0).to(tl.float32)
    if KEEP:
        tl.store(summed + source, values, written)
    count = tl.maximum(stop - stats_start, 1)
    if CENTRE:
        values = tl.where(counted, values - tl.sum(values, 1, keep_dims=True) / count, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / count + eps) * gain
    tl.store(y + rows[:, None] * pitch + features, values.to(y.dtype.element_ty), written)
