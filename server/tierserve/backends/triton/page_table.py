"""The page table's copy on the device. A step changes few of its rows, and only those are uploaded."""

import numpy as np
import torch

from tierserve.backends.base import Setup
from tierserve.backends.batch import Batch
from tierserve.backends.triton.descriptor import staging_buffer
from tierserve.model.kv_layout import blocks_for
from tierserve.model.spec import Spec

UNKNOWN = -1  # the stamp of a row whose contents on the device are not known; no real stamp is negative


class PageTable:
    """The CUDA graphs hold the address of `pages`, so it is only ever written in place.

    Uploads are queued on the stream that replays the graphs, so a step that is still running sees the old rows.
    """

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
            self._stamps[rows] = batch.page_stamps
            rows = rows[changed]
        # The row numbers and the rows go up in one copy. `index_put_` takes int32 indices, and does not wait.
        pages = batch.pages[rows, :, : self.pages.shape[2]]
        staged = staging_buffer(len(rows) + pages.size, self.pages.device)
        np.concatenate([rows, pages.ravel()], out=staged.numpy())
        indices, values = staged.to(self.pages.device, non_blocking=True).split_with_sizes([len(rows), pages.size])
        self.pages[:, :, : pages.shape[2]].index_put_((indices,), values.view(pages.shape))
