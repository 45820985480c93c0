"""The native back end. Importing this module raises ImportError where the kernels were not built."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backend, Backends, Setup, single_model_layout
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.backends.forward import forward
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.native._kernels import Workspace, instruction_sets
from tierserve.backends.native.recorder import Recorder
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network
from tierserve.model.kv_layout import KVLayout, Paging


def choose_instruction_set() -> str:
    """The best that the processor has, unless TIERSERVE_ISA names another."""
    supported = instruction_sets()
    chosen = os.environ.get("TIERSERVE_ISA") or supported[0]
    if chosen not in supported:
        raise TierserveError(f"TIERSERVE_ISA is {chosen!r}: on this processor, use one of {', '.join(supported)}.")
    return chosen


def load_native(rungs: Sequence[tuple[Network, Setup]], layout: KVLayout) -> Backends:
    workspace = Workspace(rungs[0][1].threads, layout.pool_bytes)
    # The top rung loads first. The others can then reuse its activations, and the largest temporary copies of weights
    # are freed before memory fills.
    loaded: list[Backend] = [
        NativeBackend(*rungs[index], (workspace, layout.pagings[index])) for index in reversed(range(len(rungs)))
    ]
    workspace.claim_memory()
    return Backends(loaded[::-1], layout, KVPool(layout, torch.from_numpy(workspace.kv())).clear)


class NativeBackend:
    """A row's results are the same, bit for bit, in any batch, under any chunking and on any number of threads."""

    name = "native"

    def __init__(self, network: Network, setup: Setup, shared: tuple[Workspace, Paging] | None = None) -> None:
        self.setup, self._short_context = setup, network.spec.short_context
        self.instruction_set = choose_instruction_set()
        alone = single_model_layout(network.spec, setup)
        workspace, paging = shared or (Workspace(setup.threads, alone.pool_bytes), alone.pagings[0])
        recorder = Recorder(network.spec, setup, self.instruction_set, workspace, paging)
        forward(network, recorder)
        recorder.load()
        self._program = recorder.program
        self._program.claim_memory()
        if shared is None:
            workspace.claim_memory()
        self._logits = self._program.logits()

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        tokens = batch.tokens
        if previous is not None:
            carried = previous.numpy()[batch.carried].clip(0)  # NOT_FINITE is read as id 0
            tokens = np.where(batch.carried < 0, tokens, carried).astype(np.int32)
        runs = batch.tiers, batch.starts, batch.angle_starts(self._short_context), batch.lengths
        pages = batch.pages if batch.page_rows is None else batch.pages[batch.page_rows]
        self._program.forward(*runs, pages, tokens, batch.output_rows, batch.output_tiers)
        return torch.from_numpy(self._logits[: len(batch.output_rows)])

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        values = logits.numpy()
        ids = min(self.setup.sampled_ids, values.shape[1])
        sampled = np.empty(len(values), np.int64)
        self._program.sample(values, ids, draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys, sampled)
        return torch.from_numpy(sampled)
