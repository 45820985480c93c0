"""The page table's copy on the device. A step changes few of its rows, and only those are uploaded."""

import numpy as np
import torch

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch
from tierserve.backends.triton.descriptor import staging
from tierserve.model.kv_layout import blocks_for
from tierserve.model.spec import Spec

UNKNOWN = -1  # as a stamp


class PageTable:
    def __init__(self, spec: Spec, setup: Setup) -> None:
        shape = setup.page_rows, spec.tiers[-1].kv_heads, blocks_for(setup.context(spec))
        self.pages = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        self._stamps = np.full(setup.page_rows, UNKNOWN)

    def upload(self, batch: Batch) -> None:
        rows = batch.run_rows
        if batch.page_stamps is None:
            self._stamps[rows] = UNKNOWN
        else:
            changed = self._stamps[rows] != batch.page_stamps
            if not np.count_nonzero(changed):
                return
            self._stamps[rows], rows = batch.page_stamps, rows[changed]
        pages = batch.pages[rows, :, : self.pages.shape[2]]
        staged = staging(len(rows) + pages.size, self.pages.device)
        np.concatenate([rows, pages.ravel()], out=staged.numpy())
        indices, values = staged.to(self.pages.device, non_blocking=True).split_with_sizes([len(rows), pages.size])
        self.pages[:, :, : pages.shape[2]].index_put_((indices,), values.view(pages.shape))
