"""Turns the forward pass into a list of launches that serves every batch of up to some number of rows."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tierserve.backends.base import Setup
from tierserve.backends.batch import padded_counts
from tierserve.backends.triton import tiles
from tierserve.backends.triton.descriptor import Descriptor
from tierserve.backends.triton.kernels.attention import merge_splits, paged_attention
from tierserve.backends.triton.kernels.matmul import staircase_matmul
from tierserve.backends.triton.kernels.residual import add_and_norm, embed
from tierserve.backends.triton.kernels.rotary import rotate_and_store
from tierserve.backends.triton.launch import Launch
from tierserve.backends.triton.memory import Memory
from tierserve.backends.triton.tiles import Role, Target, Tile
from tierserve.model.blocks import Attention, Matrix, Norm, Read
from tierserve.model.spec import Activation, Spec


@dataclass
class Rows:
    """An activation. For the residual stream, `branch` is a pending addition, which the next norm kernel makes."""

    values: Tensor  # [rows, pitch]
    branch: Tensor | None = None  # [splits, rows, pitch]


class Recorder:
    """Implements the `Operations` of forward.py by listing launches.

    `trunk` has those that go into the CUDA graph. `readouts` has the last product, for each padded count of outputs.
    """

    def __init__(self, spec: Spec, setup: Setup, memory: Memory, target: Target, rows: int) -> None:
        self.spec, self.setup, self.memory, self.target, self.rows = spec, setup, memory, target, rows
        self.weights, self.top = memory.weights, spec.tiers[-1]
        self.group = self.top.heads // self.top.kv_heads
        self.short, self.long = (
            tiles.attention_tile(long, self.group, spec.head_dim, memory.dtype, target) for long in (False, True)
        )
        self.step = Descriptor(spec, setup, rows, (self.short.rows // self.group, self.long.rows // self.group))
        self.trunk: list[Launch] = []
        self.readouts: dict[int, Launch] = {}
        self.separate_readouts = False
        self.residuals = [memory.activation(name, (rows, self.top.width), torch.float32) for name in ("even", "odd")]

    def embed(self, table: Read, scale: float) -> Rows:
        x, width, rows = self.residuals[0], self.top.width, tiles.rows_per_program(1, self.target)
        arguments = dict(
            table=self.weights.tensor(table, (self.spec.vocab_size, width), self.memory.dtype),
            x=x,
            **self._sections("tokens", "carried", row_count="row_stairs"),
            previous=self.memory.previous,
            scale=scale,
            width=width,
            pitch=x.stride(0),
            ROWS=rows,
            FEATURES=1024,
        )
        self.trunk.append(Launch(embed, (math.ceil(self.rows / rows), math.ceil(width / 1024)), arguments))
        return Rows(x)

    def norm(self, x: Rows, norm: Norm) -> Rows:
        self.residuals.reverse()
        y = self._norm(x, norm, "normed", summed=self.residuals[0])
        x.values, x.branch = self.residuals[0], None
        return y

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        y = self.memory.activation("records", (1, self.rows, matrix.outputs))
        self.trunk.append(self._matmul("linear", self.rows, x, matrix, y))
        return Rows(y[0])

    def glu(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        y = self.memory.activation("hidden", (1, self.rows, matrix.outputs // 2))
        self.trunk.append(self._matmul("glu", self.rows, x, matrix, y, activation))
        return Rows(y[0])

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
        splits = tiles.matmul_tile("branch", self.rows, matrix.held_as(self.setup.dtype), self.target).splits
        y = self.memory.activation("branch", (splits, self.rows, matrix.outputs), torch.float32 if splits > 1 else None)
        self.trunk.append(self._matmul("branch", self.rows, x, matrix, y))
        if norm:
            y = self._norm(Rows(y[0], y[1:] if splits > 1 else None), norm, "normed branch").values[None]
        return Rows(residual.values, y)

    def readout(self, x: Rows, norm: Norm, matrix: Matrix) -> Rows:
        """The product is launched outside the graph, since steps with equal rows can differ widely in outputs."""
        normed = self._norm(x, norm, "normed", gather=True)
        self.separate_readouts = all(len(block.tiers) == 1 for block in matrix.blocks)
        for outputs in padded_counts(self.step.outputs):
            self.readouts[outputs] = self._matmul("readout", outputs, normed, matrix, self.memory.logits[None])
        return Rows(self.memory.logits)

    def attend(self, records: Rows, attention: Attention) -> Rows:
        spec, heads, kv_heads = self.spec, self.top.heads, self.top.kv_heads
        queries, y = (self.memory.activation(name, (self.rows, heads * spec.head_dim)) for name in ("q", "attended"))
        splits = tiles.context_splits(self.rows, kv_heads, self.target)
        entries = tiles.SHORT_RUN * heads * splits
        record = (self.group * (1 + spec.gated_attention) + 2) * spec.head_dim
        layout = {
            "record_pitch": records.values.stride(0),
            "GROUP": self.group,
            "RECORD": record,
            "HEAD": spec.head_dim,
            "FEATURES": self.short.depth,
            "DEPENDENT": self.target.overlaps_kernels,
        }
        pages, cache = self.memory.page_table.pages, self.memory.cache[attention.layer]
        paging = {"queries": queries, "cache": cache, "pages": pages, "blocks": pages.shape[2]}
        result = {
            "partials": self.memory.activation("partials", (entries * spec.head_dim,), torch.float32),
            "statistics": self.memory.activation("statistics", (entries * 2,), torch.float32),
            "gates": records.values[:, (self.group + 2) * spec.head_dim :] if spec.gated_attention else records.values,
            "y": y,
            "pitch": y.stride(0),
            "GATED": spec.gated_attention,
        }
        self._rotate(records, attention, layout | paging | {"query_pitch": queries.stride(0)})
        shared = layout | paging | result | {"scale": math.log2(math.e) * attention.scale, "window": attention.window}
        if self.rows > tiles.SHORT_RUN:
            self._attention("long", self.long, self.step.long_pieces, 1, shared)
        self._attention("short", self.short, min(self.rows, self.setup.max_outputs), splits, shared)
        if splits > 1:
            arguments = layout | result | self._sections("row_heads", row_count="row_stairs")
            arguments |= {"splits": splits, "MAX_SPLITS": tiles.MAX_CONTEXT_SPLITS}
            self.trunk.append(Launch(merge_splits, (heads, self.rows), arguments))
        return Rows(y)

    def _rotate(self, records: Rows, attention: Attention, shared: dict[str, Any]) -> None:
        angles = self.weights.angles(attention.angles)

        def gain(read: Read | None, heads: int) -> Tensor:
            size = (heads * self.spec.head_dim,)
            return self.weights.tensor(read, size, torch.float32) if read else angles  # a placeholder, never read

        count = tiles.rows_per_program(16, self.target)
        arguments = dict(
            records=records.values,
            q_gain=gain(attention.q_gain, self.top.heads),
            k_gain=gain(attention.k_gain, self.top.kv_heads),
            angles=angles,
            **self._sections("positions", "angle_rows", "row_heads", "page_rows", row_count="row_stairs"),
            eps=self.spec.norm_eps,
            RECORDS=count,
            KV_HEADS=self.top.kv_heads,
            NORM=attention.q_gain is not None,
            CENTRE=self.spec.norm == "layer",
        )
        grid = (math.ceil(self.rows * self.top.kv_heads / count), self.group + 2)
        self.trunk.append(Launch(rotate_and_store, grid, arguments | shared))

    def _attention(self, kind: str, tile: Tile, pieces: int, splits: int, shared: dict[str, Any]) -> None:
        arguments = dict(
            **self._sections("positions", pieces=f"{kind}_pieces", piece_count=f"{kind}_count"),
            QUERIES=tile.rows,
            KEYS=tile.columns,
            SPLIT=splits > 1,
        )
        grid = (self.top.kv_heads, tiles.piece_programs(pieces, self.target), splits)
        self.trunk.append(Launch(paged_attention, grid, arguments | shared, tile.warps, tile.stages))

    def _norm(self, x: Rows, norm: Norm, name: str, summed: Tensor | None = None, gather: bool = False) -> Rows:
        """Normalises the sum of `x` and its branch into the activation `name`, and keeps the sum in `summed`."""
        packed, rows = self.weights.norm(norm), self.step.outputs if gather else self.rows
        y = self.memory.activation(name, (rows, self.top.width))
        kind, count = "output" if gather else "row", tiles.rows_per_program(1, self.target)
        arguments = dict(
            x=x.values,
            branch=x.values if x.branch is None else x.branch,
            summed=x.values if summed is None else summed,
            y=y,
            gains=packed.gains,
            spans=packed.spans,
            **self._sections(tiers=f"{kind}_tiers", sources="output_rows", row_count=f"{kind}_stairs"),
            pitch=y.stride(0),
            split_pitch=x.values.numel(),
            eps=self.spec.norm_eps,
            ROWS=count,
            FEATURES=packed.features,
            ALIGN=packed.align,
            SPLITS=0 if x.branch is None else len(x.branch),
            CENTRE=self.spec.norm == "layer",
            KEEP=summed is not None,
            GATHER=gather,
            DEPENDENT=self.target.overlaps_kernels,
        )
        warps = min(max(packed.features // 256, 1), 16)
        self.trunk.append(Launch(add_and_norm, (math.ceil(rows / count), packed.spans.shape[1]), arguments, warps))
        return Rows(y)

    def _matmul(
        self, role: Role, rows: int, x: Rows, matrix: Matrix, y: Tensor, gate: Activation | None = None
    ) -> Launch:
        packed = self.weights.matrix(matrix)
        tile = tiles.matmul_tile(role, rows, packed.dtype, self.target)
        panels = self.weights.panels(packed.shape, tile.columns)
        arguments = {
            "x": x.values,
            "weights": packed.values,
            "scales": packed.scales,
            "factors": packed.factors,
            "group_starts": panels if packed.group_starts is None else packed.group_starts,
            "bias": packed.values if packed.bias is None else packed.bias,
            "y": y,
            "panels": panels,
            "stairs": self.step["output_stairs" if role == "readout" else "row_stairs"],
            "x_pitch": x.values.stride(0),
            "y_pitch": y.stride(1),
            "split_pitch": y[0].numel(),
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": tile.depth,
            "SPLITS": tile.splits,
            "INPUT_ALIGN": packed.input_align,
            "OUTPUT_ALIGN": packed.output_align,
            "DTYPE": packed.dtype,
            "REGULAR": packed.group_starts is None,
            "BIAS": packed.bias is not None,
            "GATE": gate,
            "PREFETCH": tile.prefetch,
            "DEPENDENT": self.target.overlaps_kernels,
        }
        grid = (math.ceil(rows / tile.rows), len(panels), tile.splits)
        return Launch(staircase_matmul, grid, arguments, tile.warps, tile.stages)

    def _sections(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Sections of the descriptor, as kernel arguments."""
        return {name: self.step[name] for name in names} | {key: self.step[name] for key, name in renamed.items()}
