"""The device memory that all graphs share. Their steps never overlap, so they share their activations too."""

import math

import torch
from torch import Tensor

from tierserve.backends.base import Setup
from tierserve.backends.triton.weights import Weights, pitch
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.model.spec import Spec


class Memory:
    def __init__(self, spec: Spec, setup: Setup) -> None:
        self.device, self.dtype = setup.device, getattr(torch, setup.dtype)
        self.weights = Weights(spec, self.device, self.dtype)
        shape = (spec.n_layers, setup.pages, 2, PAGE_TOKENS, spec.head_dim)
        self.cache = torch.zeros(shape, dtype=self.dtype, device=self.device)
        self.previous = torch.zeros(setup.max_outputs, dtype=torch.int64, device=self.device)
        self.logits = torch.zeros(setup.max_outputs, pitch(spec.vocab_size), device=self.device)
        self.activations: dict[tuple[str, torch.dtype], Tensor] = {}

    def activation(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """The same name gives the same memory, unless it has to grow: so record the largest graph first."""
        shape = (*shape[:-1], pitch(shape[-1]))
        key, size = (name, dtype or self.dtype), math.prod(shape)
        if key not in self.activations or len(self.activations[key]) < size:
            self.activations[key] = torch.empty(size, dtype=key[1], device=self.device)
        return self.activations[key][:size].view(shape)
