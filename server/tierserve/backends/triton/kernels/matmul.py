"""The staircase product: all blocks of a matrix, for any mix of tiers, in one launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tierserve.backends.quantize import GROUP_INPUTS
from tierserve.backends.triton.kernels.hardware import dot, prefetch

# The fields of a panel, as `Weights.panels` writes them.
# First tier, tier past the last, first output, output past the last; inputs, length of a row, offset of the weights;
# offset of the scales, the distance between two groups' scales, offset of the factors.
PANEL_FIELDS = tl.constexpr(10)
GROUP = tl.constexpr(GROUP_INPUTS)
HALF = tl.constexpr(GROUP_INPUTS // 2)


@triton.jit
def _level(stored: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Gives stored - OFFSET as a float, by way of the low bits of 2^23. A conversion instruction is 8 times slower."""
    return (stored | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + OFFSET)


@triton.jit
def staircase_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    group_starts: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    panels: tl.tensor,
    stairs: tl.tensor,
    x_pitch: tl.tensor,
    y_pitch: tl.tensor,
    split_pitch: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    INPUT_ALIGN: tl.constexpr,
    OUTPUT_ALIGN: tl.constexpr,
    DTYPE: tl.constexpr,
    REGULAR: tl.constexpr,
    BIAS: tl.constexpr,
    GATE: tl.constexpr,
    PREFETCH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, panels, splits). A panel is up to COLUMNS outputs of one block.

    Each split sums its share of the inputs into a plane of `y` of its own. The next norm adds the
    planes up in a fixed order, so there are no atomics and a step is repeatable. GATE is None, or the
    activation through which each even output goes before it multiplies the next.

    int8 and int4 weights are unpacked here, from the form of `loading.PackedBlock`. Unless the groups are REGULAR,
    `group_starts` says where each begins.
    """
    if DEPENDENT:
        gdc_launch_dependents()
    panel = panels + tl.program_id(1) * PANEL_FIELDS
    last_row = tl.load(stairs + tl.load(panel))
    first_row = tl.load(stairs + tl.load(panel + 1)) + tl.program_id(0) * ROWS
    start = tl.load(panel + 2).to(tl.int32) // OUTPUT_ALIGN * OUTPUT_ALIGN  # tells the compiler of the alignment
    stop = tl.load(panel + 3).to(tl.int32) // OUTPUT_ALIGN * OUTPUT_ALIGN
    inputs = tl.load(panel + 4).to(tl.int32) // INPUT_ALIGN * INPUT_ALIGN
    ROW_ALIGN: tl.constexpr = HALF if DTYPE == "int4" else INPUT_ALIGN
    length = tl.load(panel + 5).to(tl.int32) // ROW_ALIGN * ROW_ALIGN
    weights += tl.load(panel + 6) // ROW_ALIGN * ROW_ALIGN
    scales += tl.load(panel + 7) // OUTPUT_ALIGN * OUTPUT_ALIGN
    scale_pitch = tl.load(panel + 8).to(tl.int32) // OUTPUT_ALIGN * OUTPUT_ALIGN
    factors += tl.load(panel + 9) // INPUT_ALIGN * INPUT_ALIGN
    split = tl.program_id(2)
    if PREFETCH:  # noqa: SIM102
        if (first_row < last_row) & (tl.program_id(0) == 0):
            size = (stop - start) * length
            prefetch(weights + size * split // SPLITS, weights + size * (split + 1) // SPLITS)
    if DEPENDENT:
        gdc_wait()
    if first_row >= last_row:
        return

    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    live_rows, live_columns = (rows < last_row)[:, None], columns < stop - start
    x += rows[:, None] * x_pitch
    weights += columns * length
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    if DTYPE == "int4":
        groups, half = length // HALF, tl.arange(0, HALF)
        share = (groups + SPLITS - 1) // SPLITS
        last = tl.minimum(groups, (split + 1) * share)
        for first in range(split * share, last, DEPTH // GROUP):
            for index in tl.static_range(DEPTH // GROUP):
                group = first + index
                if REGULAR:
                    begin, end = group * GROUP, tl.minimum(inputs, last * GROUP)
                else:
                    begin = tl.load(group_starts + tl.minimum(group, last)) // INPUT_ALIGN * INPUT_ALIGN
                    end = tl.load(group_starts + tl.minimum(group + 1, last)) // INPUT_ALIGN * INPUT_ALIGN
                present = columns < tl.where(group < last, stop - start, 0)
                pairs = tl.load(weights + group * HALF + half[:, None], present, other=0).to(tl.int32)
                scale = tl.load(scales + group * scale_pitch + columns, present, other=0.0).to(tl.float32)
                for high in tl.static_range(2):
                    depth = begin + high * HALF + half
                    factor = tl.load(factors + depth, depth < end, other=0.0)[:, None]
                    left = tl.load(x + depth[None, :], live_rows & (depth[None, :] < end), other=0.0)
                    right = _level(pairs >> (4 * high) & 15, 8) * scale * factor
                    total = dot(left, right.to(left.dtype), total)
    else:
        share = (inputs + 16 * SPLITS - 1) // (16 * SPLITS) * 16
        count, depth = tl.minimum(share, inputs - split * share), tl.arange(0, DEPTH)
        x += split * share + depth[None, :]
        weights += split * share + depth[:, None]
        for done in range(0, count, DEPTH):
            left = tl.load(x, live_rows & (depth[None, :] < count - done), other=0.0)
            right = tl.load(weights, live_columns & (depth[:, None] < count - done), other=0)
            if DTYPE == "int8":
                factor = tl.load(factors + split * share + done + depth, depth < count - done, other=0.0)
                right = (_level(right.to(tl.int32), 128) * factor[:, None]).to(left.dtype)
            total = dot(left, right, total)
            x += DEPTH
            weights += DEPTH
        if DTYPE == "int8":
            total *= tl.load(scales + columns, live_columns, other=0.0)

    if BIAS:  # only the first split adds it
        total += tl.load(bias + start + columns, live_columns, other=0.0) * (1 - tl.minimum(split, 1))
    if GATE is not None:
        gates, values = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        # Both are x times a sigmoid: for GELU, of 2 sqrt(2 / pi) (x + 0.044715 x^3).
        slopes = gates * (1.59576912 + 0.07135482 * gates * gates) if GATE == "gelu_tanh" else gates
        result = gates / (1 + tl.exp(-slopes)) * values
        outputs = start // OUTPUT_ALIGN * (OUTPUT_ALIGN // 2) + tl.arange(0, COLUMNS // 2)
        live_outputs = outputs < stop // OUTPUT_ALIGN * (OUTPUT_ALIGN // 2)
    else:
        result = total
        outputs = start + tl.arange(0, COLUMNS)
        live_outputs = outputs < stop
    y += split * split_pitch + rows[:, None] * y_pitch + outputs[None, :]
    tl.store(y, result.to(y.dtype.element_ty), live_rows & live_outputs[None, :])
