"""The memory of the KV pool, which all rungs share. `model/kv_layout.py` defines its layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tierserve.model.kv_layout import PAGE_TOKENS, KVLayout


@dataclass(frozen=True)
class KVPool:
    layout: KVLayout
    memory: Tensor  # [layout.pool_bytes] of uint8

    @classmethod
    def zeros(cls, layout: KVLayout, device: torch.device) -> "KVPool":
        return cls(layout, torch.zeros(layout.pool_bytes, dtype=torch.uint8, device=device))

    def layers(self, rung: int, dtype: torch.dtype) -> Tensor:
        """One rung's view: [layers, page numbers, keys then values, PAGE_TOKENS, head_dim].

        Where a frame holds pages end to end, the layers overlap, and only the numbers from `Paging.pages` are pages.
        """
        (layers, tile_bytes), paging = self.layout.page_sizes[rung], self.layout.pagings[rung]
        tile = tile_bytes // dtype.itemsize
        head_dim = tile // (2 * PAGE_TOKENS)
        return self.memory.view(dtype).as_strided(
            (layers, paging.page_limit, 2, PAGE_TOKENS, head_dim),
            (paging.layer_stride * tile, tile, tile // 2, head_dim, 1),
        )

    def clear(self, frames: list[int]) -> None:
        """Zeroes whole frames. On a GPU it is queued behind the steps launched so far, and does not wait."""
        if not frames:
            return
        cells = self.memory.view(torch.int32).view(self.layout.rows, self.layout.frames, -1)
        if cells.is_cpu:
            cells.numpy()[:, frames] = 0
        else:
            indices = torch.tensor(frames, pin_memory=cells.is_cuda)
            cells.index_fill_(1, indices.to(cells.device, non_blocking=cells.is_cuda), 0)
