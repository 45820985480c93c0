"""The staircase product: all blocks of a matrix, for any mix of tiers, in one launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tierserve.backends.triton.kernels.hardware import dot, prefetch

PANEL_FIELDS = tl.constexpr(6)  # first tier, tier past the last, first output, output past the last, inputs, offset


@triton.jit
def staircase_matmul(
    x: tl.tensor,
    weights: tl.tensor,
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
    BIAS: tl.constexpr,
    GATE: tl.constexpr,
    PREFETCH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, panels, splits). A panel is up to COLUMNS outputs of one block.

    Each split sums its share of the inputs into a plane of `y` of its own. The next norm adds the
    planes up in a fixed order, so there are no atomics and a step is repeatable. GATE is None, or the
    activation through which each even output goes before it multiplies the next.
    """
    if DEPENDENT:
        gdc_launch_dependents()
    panel = panels + tl.program_id(1) * PANEL_FIELDS
    last_row = tl.load(stairs + tl.load(panel))
    first_row = tl.load(stairs + tl.load(panel + 1)) + tl.program_id(0) * ROWS
    start = tl.load(panel + 2).to(tl.int32) // OUTPUT_ALIGN * OUTPUT_ALIGN  # tells the compiler of the alignment
    stop = tl.load(panel + 3).to(tl.int32) // OUTPUT_ALIGN * OUTPUT_ALIGN
    inputs = tl.load(panel + 4).to(tl.int32) // INPUT_ALIGN * INPUT_ALIGN
    weights += tl.load(panel + 5) // INPUT_ALIGN * INPUT_ALIGN
    split = tl.program_id(2)
    if PREFETCH:  # noqa: SIM102
        if (first_row < last_row) & (tl.program_id(0) == 0):
            size = (stop - start) * inputs
            prefetch(weights + size * split // SPLITS, weights + size * (split + 1) // SPLITS)
    if DEPENDENT:
        gdc_wait()
    if first_row >= last_row:
        return

    share = (inputs + 16 * SPLITS - 1) // (16 * SPLITS) * 16
    count = tl.minimum(share, inputs - split * share)
    rows, columns, depth = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    live_rows, live_columns = (rows < last_row)[:, None], (columns < stop - start)[None, :]
    x += split * share + rows[:, None] * x_pitch + depth[None, :]
    weights += split * share + columns[None, :] * inputs + depth[:, None]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(0, count, DEPTH):
        left = tl.load(x, live_rows & (depth[None, :] < count - done), other=0.0)
        right = tl.load(weights, live_columns & (depth[:, None] < count - done), other=0.0)
        total = dot(left, right, total)
        x += DEPTH
        weights += DEPTH

    if BIAS:  # only the first split adds it
        total += tl.load(bias + start + columns[None, :], live_columns, other=0.0) * (1 - tl.minimum(split, 1))
    if GATE is not None:
        gates, values = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        # Both are x times a sigmoid: for GELU, of 2 sqrt(2 / pi) (x + 0.044715 x^3).
        slopes = gates * (1.59576912 + 0.07135482 * gates * gates) if GATE == "gelu_tanh" else gates
        result = gates / (1 + tl.exp(-slopes)) * values
        outputs = start // OUTPUT_ALIGN * (OUTPUT_ALIGN // 2) + tl.arange(0, COLUMNS // 2)
        live_outputs = outputs < stop // OUTPUT_ALIGN * (OUTPUT_ALIGN // 2)
    else:
        result = total
        outputs = start + columns
        live_outputs = outputs < stop
    y += split * split_pitch + rows[:, None] * y_pitch + outputs[None, :]
    tl.store(y, result.to(y.dtype.element_ty), live_rows & live_outputs[None, :])
