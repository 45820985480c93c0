"""The device memory that all graphs share. Their steps never overlap, so they share their activations too."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tierserve.backends.base import Setup, single_model_layout
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.loading import float_type
from tierserve.backends.triton.page_table import PageTable
from tierserve.backends.triton.weights import Weights, pitch
from tierserve.model.spec import Spec


@dataclass(frozen=True)
class Workspace:
    """What the rungs of a ladder share."""

    pool: KVPool
    activations: dict[tuple[str, torch.dtype], Tensor] = field(default_factory=dict)


class Memory:
    """One rung's device memory: its weights, page table and logits, and its views of the shared workspace."""

    def __init__(self, spec: Spec, setup: Setup, workspace: Workspace | None = None, rung: int = 0) -> None:
        workspace = workspace or Workspace(KVPool.zeros(single_model_layout(spec, setup), setup.device))
        self.device, self.dtype = setup.device, float_type(setup.dtype)
        self.weights = Weights(spec, self.device, setup.dtype, setup.context(spec))
        self.cache = workspace.pool.layers(rung, self.dtype)
        self.page_table = PageTable(spec, setup)
        self.previous = torch.zeros(setup.max_outputs, dtype=torch.int64, device=self.device)
        self.logits = torch.zeros(setup.max_outputs, pitch(spec.vocab_size), device=self.device)
        self.activations = workspace.activations

    def activation(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """The same name gives the same memory unless it has to grow, so the largest graph must be recorded first."""
        shape = (*shape[:-1], pitch(shape[-1]))
        key, size = (name, dtype or self.dtype), math.prod(shape)
        if key not in self.activations or len(self.activations[key]) < size:
            self.activations[key] = torch.empty(size, dtype=key[1], device=self.device)
        return self.activations[key][:size].view(shape)
