"""The joint loss of a supernet's tiers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tierserve.model.module import Supernet
from tierserve_train.config import Objective
from tierserve_train.learning import selection
from tierserve_train.learning.losses import cross_entropy, distillation, readout_loss

TERMS = ("cross_entropy", "z_loss", "distillation")


class JointLoss(nn.Module):
    """It is a module so that FSDP, which gathers weights around `forward`, covers the readouts too."""

    def __init__(self, module: Supernet, objective: Objective) -> None:
        super().__init__()
        selection.check(module.spec, objective)
        self.module, self.objective, self.spec = module, objective, module.spec
        self.weights = selection.loss_weights(module.spec, objective)
        self.distill_weights = selection.distill_weights(module.spec, objective)

    def passes(self, sizes: Sequence[int]) -> list[Sequence[int]]:
        """Groups tiers by the trunk pass that serves them."""
        return [[size] for size in sizes] if self.spec.type == "dense" else [sizes]

    def scored(self, sizes: Sequence[int]) -> Sequence[int]:
        """The tiers that have a loss when `sizes` are selected."""
        return self.spec.trained if self.objective.detach_trunk else sizes

    def forward(self, inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """One pass. Sums over its targets: the weighted loss, and the terms of each tier as [tiers, TERMS]."""
        objective, scored, targets = self.objective, self.scored(sizes), targets.flatten()
        hidden = self.module.trunk(inputs, scored[-1]).flatten(0, 1)
        loss, terms = hidden.new_zeros(()), hidden.new_zeros(len(self.spec.trained), len(TERMS))
        for size in scored:
            head = self._head(hidden if size in sizes else hidden.detach(), size, self.spec.stage_grad_scale)
            total, terms[self.spec.trained.index(size), :2] = readout_loss(
                *head, cross_entropy(targets, objective.z_loss)
            )
            loss = loss + self.weights[size] * total
        if objective.distill == "max" and torch.is_grad_enabled():
            teacher = distillation(
                *self._head(hidden, sizes[-1]), targets, objective.distill_kl, objective.distill_temperature
            )
            for size in sizes[:-1]:
                total, terms[self.spec.trained.index(size), 2:] = readout_loss(*self._head(hidden, size), teacher)
                loss = loss + self.weights[size] * self.distill_weights[size] * total
        return loss, terms

    def _head(self, hidden: Tensor, size: int, gamma: float = 1.0) -> tuple[Tensor, Tensor]:
        """The two factors of a tier's logits. `gamma` scales the gradient into all that narrower tiers also read."""
        module, position = self.module, self.spec.trained.index(size)
        normalised = module.terminal_norm(hidden, size)
        gain, matrix = module.terminal_gain(size), module.readout_matrix(size)
        if gamma != 1 and position > 0:
            shared = self.spec.width(self.spec.trained[position - 1])
            normalised = _damp(normalised, shared, gamma)
            gain = gain if module.final_norms else _damp(gain, shared, gamma)
            matrix = matrix if module.readouts else _damp(matrix, shared, gamma)
        return normalised * (gain * module.logit_scale(size)), matrix


def _damp(x: Tensor, columns: int, gamma: float) -> Tensor:
    """The same values, with the gradient of the first `columns` multiplied by `gamma`."""
    first, rest = x.split([columns, x.shape[-1] - columns], dim=-1)
    return torch.cat([torch.lerp(first.detach(), first, gamma), rest], dim=-1)
