"""The step descriptor: all that the kernels know of a batch, in one buffer that takes one copy."""

import math

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch, Ints, stairs
from tierserve.backends.triton.tiles import SHORT_RUN
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.spec import Spec


def staging(words: int, device: torch.device) -> Tensor:
    """Host memory for a copy that does not wait.

    The host may be steps ahead of the device. PyTorch's allocator does not hand pinned memory out
    again until the copies from it have run, so a fresh buffer for each copy is both safe and cheap.
    """
    return torch.empty(words, dtype=torch.int32, pin_memory=device.type == "cuda")


class Descriptor:
    """Holds any batch of up to `rows` rows. Indexing it by a section's name gives that section on the device."""

    def __init__(self, spec: Spec, setup: Setup, rows: int, piece_rows: tuple[int, int]) -> None:
        """`piece_rows` is how many rows an attention tile takes, of a short run and of a long one."""
        self.piece_rows, self.short_context = piece_rows, spec.short_context
        self.kv_heads = np.array([tier.kv_heads for tier in spec.tiers], np.int32)
        self.outputs = min(setup.max_outputs, rows * len(spec.tiers))
        self.long_pieces = rows // (SHORT_RUN + 1) + rows // piece_rows[1]
        runs, blocks = min(rows, setup.max_outputs), math.ceil(setup.context(spec) / PAGE_TOKENS)
        sizes = {
            **dict.fromkeys(["row_stairs", "output_stairs"], len(spec.tiers) + 1),  # so entry 0 is the count
            **dict.fromkeys(["block_count", "short_count", "long_count"], 1),
            **dict.fromkeys(
                ["tokens", "carried", "positions", "angle_rows", "row_tiers", "row_heads", "row_runs"], rows
            ),
            **dict.fromkeys(["output_rows", "output_tiers"], self.outputs),
            "short_pieces": rows * 5,
            "long_pieces": max(self.long_pieces, 1) * 5,
            "pages": runs * spec.tiers[-1].kv_heads * blocks,  # last, since only its used part is copied
        }
        self.sections, end = {}, 0
        for name, size in sizes.items():
            self.sections[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles a kernel anew for a pointer that is not 16-byte aligned
        self.words = torch.zeros(end, dtype=torch.int32, device=setup.device)

    def __getitem__(self, name: str) -> Tensor:
        return self.words[self.sections[name]]

    def upload(self, batch: Batch) -> None:
        row_tiers, ends = batch.row_tiers, batch.starts + batch.lengths
        pages = batch.pages[:, :, : -(-int(ends.max()) // PAGE_TOKENS)]
        runs = np.stack(
            [batch.first_rows, batch.lengths, batch.starts, np.arange(len(ends)), self.kv_heads[batch.tiers]], axis=1
        )
        long = batch.lengths > SHORT_RUN
        short_pieces, long_pieces = _cut(runs[~long], self.piece_rows[0]), _cut(runs[long], self.piece_rows[1])
        sections = {
            "row_stairs": stairs(row_tiers, len(self.kv_heads)),
            "output_stairs": stairs(batch.output_tiers, len(self.kv_heads)),
            "block_count": np.array(pages.shape[2]),
            "short_count": np.array(len(short_pieces)),
            "long_count": np.array(len(long_pieces)),
            "tokens": batch.tokens,
            "carried": batch.carried,
            "positions": batch.positions,
            "angle_rows": batch.angle_rows(self.short_context),
            "row_tiers": row_tiers,
            "row_heads": self.kv_heads[row_tiers],
            "row_runs": batch.row_runs,
            "output_rows": batch.output_rows,
            "output_tiers": batch.output_tiers,
            "short_pieces": short_pieces,
            "long_pieces": long_pieces,
            "pages": pages,
        }
        host = staging(self.sections["pages"].start + pages.size, self.words.device)
        words = host.numpy()
        for name, values in sections.items():
            words[self.sections[name]][: values.size] = values.ravel()  # raises if the batch is too big
        self.words[: len(host)].copy_(host, non_blocking=True)


def _cut(runs: Ints, rows: int) -> Ints:
    """Cuts runs into pieces of up to `rows` rows, in the form that `paged_attention` reads, the longest work first."""
    counts = -(-runs[:, 1] // rows)
    pieces = np.repeat(runs, counts, axis=0)
    skipped = (np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)) * rows
    pieces[:, 0] += skipped
    pieces[:, 1] = np.minimum(pieces[:, 1] - skipped, rows)
    pieces[:, 2] += skipped
    return pieces[np.argsort(-pieces[:, 2])]
