"""The step descriptor: a batch's metadata for the kernels, except its pages, in one buffer that is uploaded at once.

Most steps differ from the one before only in their tokens and positions. So a copy of the buffer stays on the host, its
sections for those come first, and an upload ends after them unless the rest changed too.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch, Ints, stairs
from tierserve.backends.triton.tiles import SHORT_RUN
from tierserve.model.spec import Spec

# A piece is as many rows of a run as one attention tile takes.
PIECE_FIELDS = 4  # first row, rows, row of the page table, KV heads


def staging_buffer(words: int, device: torch.device) -> Tensor:
    """Pinned host memory, for an upload that does not wait for the device.

    The host may be steps ahead of the device. PyTorch's allocator does not hand pinned memory out
    again until the copies from it have run, so a fresh buffer for each copy is both safe and cheap.
    """
    return torch.empty(words, dtype=torch.int32, pin_memory=device.type == "cuda")


class _RowLayout(NamedTuple):
    """What is derived from a batch's tiers, lengths, page rows and outputs. It is reused while `key` is unchanged."""

    key: list[bytes]
    row_runs: Ints
    row_offsets: Ints  # within their runs
    most_outputs: int  # at any one tier


class Descriptor:
    """Holds any batch of up to `rows` rows. Indexing it by a section's name gives that section on the device."""

    def __init__(self, spec: Spec, setup: Setup, rows: int, piece_rows: tuple[int, int]) -> None:
        """`piece_rows` is how many rows an attention tile takes, of a short run and of a long one."""
        self.piece_rows, self.short_context = piece_rows, spec.short_context
        self.kv_heads = np.array([tier.kv_heads for tier in spec.tiers], np.int32)
        self.outputs = min(setup.max_outputs, rows * len(spec.tiers))
        self.long_pieces = rows // (SHORT_RUN + 1) + rows // piece_rows[1]
        sizes = {
            **dict.fromkeys(
                ["tokens", "carried", "positions", "angle_rows", "row_tiers", "row_heads", "page_rows"], rows
            ),
            **dict.fromkeys(["row_stairs", "output_stairs"], len(spec.tiers) + 1),  # entry 0 is the total count
            **dict.fromkeys(["short_count", "long_count"], 1),
            **dict.fromkeys(["output_rows", "output_tiers"], self.outputs),
            "short_pieces": rows * PIECE_FIELDS,
            "long_pieces": max(self.long_pieces, 1) * PIECE_FIELDS,
        }
        self.sections, end = {}, 0
        for name, size in sizes.items():
            self.sections[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles a kernel anew for a pointer that is not 16-byte aligned
        self.words = torch.zeros(end, dtype=torch.int32, device=setup.device)
        self._copy = np.zeros(end, np.int32)
        self._host = {name: self._copy[section] for name, section in self.sections.items()}
        self.row_layout = _RowLayout([], self._copy[:0], self._copy[:0], 0)

    def __getitem__(self, name: str) -> Tensor:
        return self.words[self.sections[name]]

    def upload(self, batch: Batch) -> None:
        host, rows, end = self._host, len(batch.tokens), self.sections["row_tiers"].start
        layout = batch.tiers, batch.lengths, batch.run_rows, batch.output_rows, batch.output_tiers
        if (key := [each.tobytes() for each in layout]) != self.row_layout.key:
            self._lay_out(batch, key)
            end = len(self._copy)
        runs, offsets = self.row_layout.row_runs, self.row_layout.row_offsets
        host["tokens"][:rows], host["carried"][:rows] = batch.tokens, batch.carried
        host["positions"][:rows] = host["angle_rows"][:rows] = batch.starts.take(runs) + offsets
        if batch.horizons is not None:
            host["angle_rows"][:rows] = batch.angle_starts(self.short_context).take(runs) + offsets
        staged = staging_buffer(end, self.words.device)
        staged.numpy()[:] = self._copy[:end]
        self.words[:end].copy_(staged, non_blocking=True)

    def _lay_out(self, batch: Batch, key: list[bytes]) -> None:
        runs, first_rows, tiers = batch.row_runs, batch.first_rows, len(self.kv_heads)
        row_tiers, output_stairs = batch.tiers.take(runs), stairs(batch.output_tiers, tiers)
        whole = np.array([first_rows, batch.lengths, batch.run_rows, self.kv_heads.take(batch.tiers)]).T
        whole, long = whole[(-batch.starts).argsort()], batch.lengths.max() > SHORT_RUN  # the longest work goes first
        short_pieces = _cut(whole[whole[:, 1] <= SHORT_RUN] if long else whole, self.piece_rows[0])
        long_pieces = _cut(whole[whole[:, 1] > SHORT_RUN], self.piece_rows[1]) if long else whole[:0]
        sections = {
            "row_tiers": row_tiers,
            "row_heads": self.kv_heads.take(row_tiers),
            "page_rows": batch.run_rows.take(runs),
            "row_stairs": stairs(row_tiers, tiers),
            "output_stairs": output_stairs,
            "output_rows": batch.output_rows,
            "output_tiers": batch.output_tiers,
            "short_pieces": short_pieces,
            "long_pieces": long_pieces,
        }
        for name, values in sections.items():
            self._host[name][: values.size] = values.ravel()  # raises if the batch is too big
        self._host["short_count"][0], self._host["long_count"][0] = len(short_pieces), len(long_pieces)
        offsets = np.arange(len(runs), dtype=np.int32) - first_rows.take(runs)
        self.row_layout = _RowLayout(key, runs, offsets, int((output_stairs[:-1] - output_stairs[1:]).max()))


def _cut(runs: Ints, rows: int) -> Ints:
    """Cuts runs into pieces of up to `rows` rows. A run's last piece comes first, as it has most to attend to."""
    if runs[:, 1].max(initial=0) <= rows:
        return runs
    counts = -(-runs[:, 1] // rows)
    pieces = np.repeat(runs, counts, axis=0)
    skipped = (np.repeat(np.cumsum(counts), counts) - np.arange(1, len(pieces) + 1)) * rows
    pieces[:, 0] += skipped
    pieces[:, 1] = np.minimum(pieces[:, 1] - skipped, rows)
    return pieces
