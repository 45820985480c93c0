"""Turns the forward pass into a C++ program, and then packs its weights one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Setup
from tierserve.backends.batch import Floats
from tierserve.backends.native import _kernels as kernels
from tierserve.backends.quantize import boosted_blocks
from tierserve.model.blocks import Attention, Matrix, Norm, Read
from tierserve.model.kv_layout import Paging
from tierserve.model.spec import Activation, Spec

SLICE_ROWS = 256  # how many rows of a weight are held in float32 at a time; a whole number of panels
GATES: dict[Activation, kernels.Epilogue] = {"silu": kernels.Epilogue.swiglu, "gelu_tanh": kernels.Epilogue.geglu}


@dataclass(frozen=True)
class Rows:
    buffer: kernels.Buffer
    norm: kernels.Norm | None = None  # a pending norm, which the product that reads these rows applies


class Recorder:
    """Implements the `Operations` of forward.py by adding each to the C++ program."""

    def __init__(
        self, spec: Spec, setup: Setup, instruction_set: str, workspace: kernels.Workspace, paging: Paging
    ) -> None:
        self._top, self._dtype, self._vocab_size = spec.tiers[-1], setup.dtype, spec.vocab_size
        self._loads: list[tuple[int, Callable[[], None]]] = []  # each with the size of the largest tensor that it reads
        self._head_dim = spec.head_dim
        self._layer_stride = paging.layer_stride
        context = setup.context(spec)
        limits = kernels.Limits(
            spec.vocab_size,
            pages=paging.page_limit,
            rows=setup.max_rows,
            outputs=setup.max_outputs,
            angles=context + (spec.short_context or 0),
        )
        heads = kernels.Heads(
            size=spec.head_dim,
            queries=self._top.heads // self._top.kv_heads,
            gated=spec.gated_attention,
            centred=spec.norm == "layer",
            epsilon=spec.norm_eps,
            of_tier=[tier.kv_heads for tier in spec.tiers],
        )
        widths = [tier.width for tier in spec.tiers]
        program = kernels.Program(instruction_set, kernels.DType[setup.dtype], workspace, limits, widths, heads)
        self.program = program
        # Layers share each operation's buffer, as one has finished with it before the next writes to it.
        self._buffer = cache(lambda operation, width: program.buffer(width))
        self._table = cache(lambda angles: program.rotary_table(_floats(angles(context))))

    def load(self) -> None:
        """Loads the largest weights first, so that their temporary copies are freed before memory fills."""
        for _, load in sorted(self._loads, key=lambda entry: -entry[0]):
            load()
        kernels.trim_heap()

    def embed(self, table: Read, scale: float) -> Rows:
        y = self._buffer("embed", self._top.width)
        self.program.embed(y, scale)
        self._loads.append((self._vocab_size * self._top.width, partial(self._load_embedding, table)))
        return Rows(y)

    def norm(self, x: Rows, norm: Norm) -> Rows:
        return Rows(x.buffer, self._norm(norm))

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        return self._product(x, matrix, kernels.Epilogue.store, self._buffer("linear", matrix.outputs))

    def attend(self, records: Rows, attention: Attention) -> Rows:
        y = self._buffer("attend", self._top.heads * self._head_dim)
        gains = [_floats(read()) if read else np.empty(0, np.float32) for read in (attention.q_gain, attention.k_gain)]
        table, first_tile = self._table(attention.angles), attention.layer * self._layer_stride
        self.program.attend(first_tile, records.buffer, y, table, attention.window, attention.scale, *gains)
        return Rows(y)

    def glu(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        return self._product(x, matrix, GATES[activation], self._buffer("glu", matrix.outputs // 2))

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
        if norm is None:
            return self._product(x, matrix, kernels.Epilogue.add, residual.buffer)
        branch = self._product(x, matrix, kernels.Epilogue.store, self._buffer("branch", matrix.outputs))
        self.program.add_norm(self._norm(norm), branch.buffer, residual.buffer)
        return residual

    def readout(self, x: Rows, norm: Norm, matrix: Matrix) -> Rows:
        """The logits go to the program's own buffer."""
        self._plan_load(self.program.readout(*self._outline(matrix), self._norm(norm), x.buffer), matrix)
        return x

    def _norm(self, norm: Norm) -> kernels.Norm:
        spans = [[kernels.Span(span.stats_start, span.start, span.stop) for span in tier] for tier in norm.spans]
        return self.program.norm(spans, [_floats(read()) for read in norm.gains])

    def _product(self, x: Rows, matrix: Matrix, epilogue: kernels.Epilogue, y: kernels.Buffer) -> Rows:
        self._plan_load(self.program.linear(*self._outline(matrix), epilogue, x.norm, x.buffer, y), matrix)
        return Rows(y)

    def _outline(self, matrix: Matrix) -> tuple[list[kernels.Block], kernels.DType]:
        blocks = [kernels.Block(b.tiers.start, b.tiers.stop, b.start, b.stop, b.inputs, b.scale) for b in matrix.blocks]
        return blocks, kernels.DType[matrix.held_as(self._dtype)]

    def _plan_load(self, product: kernels.Product, matrix: Matrix) -> None:
        self._loads.append((max(block.size for block in matrix.blocks), partial(self._load_matrix, product, matrix)))

    def _load_embedding(self, table: Read) -> None:
        for first, values in _slices(table()):
            self.program.load_embedding(first, values)

    def _load_matrix(self, product: kernels.Product, matrix: Matrix) -> None:
        factors: dict[int, Tensor] = {}
        for index, (block, weight, boosts) in enumerate(boosted_blocks(matrix, self._dtype)):
            for first, values in _slices(weight, boosts):
                self.program.load_block(product, index, first, values)
            if block.bias:
                self.program.load_bias(product, index, _floats(block.bias()))
            if boosts is not None:
                factors |= dict.fromkeys(block.tiers, boosts.reciprocal())
        for tier, inverses in factors.items():
            self.program.load_input_factors(product, tier, _floats(inverses))


def _floats(tensor: Tensor) -> Floats:
    return tensor.detach().float().contiguous().numpy()


def _slices(weight: Tensor, boosts: Tensor | None = None) -> Iterator[tuple[int, Floats]]:
    """Gives each slice's first row and its values. One buffer is reused, so a slice is valid only until the next."""
    staging = torch.empty(SLICE_ROWS, weight.shape[1], dtype=torch.float32)
    for first in range(0, len(weight), SLICE_ROWS):
        rows = weight[first : first + SLICE_ROWS].detach()
        values = staging[: len(rows)].copy_(rows)
        yield first, (values if boosts is None else values.mul_(boosts)).numpy()
