"""The joint loss of a supernet's tiers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tierserve.model.module import Supernet
from tierserve_train.config import Objective
from tierserve_train.learning import selection, soft_targets
from tierserve_train.learning.losses import (
    IGNORED,
    Head,
    SoftTargets,
    cross_entropy,
    distillation,
    readout_loss,
    target_logprobs,
)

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

    def forward(
        self, inputs: Tensor, targets: Tensor, sizes: Sequence[int], teacher: Head | None = None, beta: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """One pass. Sums over its targets: the weighted loss, and the terms of each tier as [tiers, TERMS].

        `teacher` is another model's head for these inputs, and `beta` is that of the oracle teacher.
        """
        objective, scored, targets = self.objective, self.scored(sizes), targets.flatten()
        hidden = self.module.trunk(inputs, scored[-1]).flatten(0, 1)
        loss, terms = hidden.new_zeros(()), hidden.new_zeros(len(self.spec.trained), len(TERMS))
        for size in scored:
            head = self._head(hidden if size in sizes else hidden.detach(), size, self.spec.stage_grad_scale)
            (total,), terms[self.spec.trained.index(size), :2] = readout_loss(
                [head], cross_entropy(targets, objective.z_loss)
            )
            loss = loss + self.weights[size] * total
        if torch.is_grad_enabled() and (teacher or (objective.distill != "none" and len(sizes) > 1)):
            teacher_logprobs, students = self._distillation_pair(
                {size: self._head(hidden, size) for size in sizes}, targets, teacher, beta
            )
            criterion = distillation(teacher_logprobs, targets, objective.distill_kl, objective.distill_temperature)
            for size, total, term in zip(students, *readout_loss(list(students.values()), criterion), strict=True):
                terms[self.spec.trained.index(size), 2:] = term
                loss = loss + self.weights[size] * self.distill_weights[size] * total
        return loss, terms

    def logprobs(self, inputs: Tensor, targets: Tensor, sizes: Sequence[int]) -> Tensor:
        """The log-probabilities of the scored targets, as [targets, sizes]."""
        hidden, targets = self.module.trunk(inputs, sizes[-1]).flatten(0, 1), targets.flatten()
        columns = [target_logprobs(self._head(hidden, size), targets)[:, 0] for size in sizes]
        return torch.stack(columns, dim=1)[targets != IGNORED]

    def _distillation_pair(
        self, heads: dict[int, Head], targets: Tensor, teacher: Head | None, beta: float
    ) -> tuple[SoftTargets, dict[int, Head]]:
        """The teacher's distribution, and the heads that learn it."""
        objective, temperature = self.objective, self.objective.distill_temperature
        if teacher:  # two models with one tokenizer may pad their tables to different lengths
            ids = min(len(teacher.matrix), self.spec.vocab_size)
            students = {size: Head(features, matrix[:ids]) for size, (features, matrix) in heads.items()}
            return soft_targets.single(Head(teacher.features, teacher.matrix[:ids]), temperature), students
        if objective.distill == "max":
            return soft_targets.single(heads.pop(max(heads)), temperature), heads
        shares = [self.weights[size] if objective.ensemble_weights == "loss_weights" else 1.0 for size in heads]
        return soft_targets.mixture(list(heads.values()), shares, beta, targets, temperature), heads

    def _head(self, hidden: Tensor, size: int, gamma: float = 1.0) -> Head:
        """`gamma` scales the gradient into all that narrower tiers also read."""
        module, position = self.module, self.spec.trained.index(size)
        normalised = module.terminal_norm(hidden, size)
        gain, matrix = module.terminal_gain(size), module.readout_matrix(size)
        if gamma != 1 and position > 0:
            shared = self.spec.width(self.spec.trained[position - 1])
            normalised = _damp(normalised, shared, gamma)
            gain = gain if module.final_norms else _damp(gain, shared, gamma)
            matrix = matrix if module.readouts else _damp(matrix, shared, gamma)
        return Head(normalised * (gain * module.logit_scale(size)), matrix)


def _damp(x: Tensor, columns: int, gamma: float) -> Tensor:
    """The same values, with the gradient of the first `columns` multiplied by `gamma`."""
    first, rest = x.split([columns, x.shape[-1] - columns], dim=-1)
    return torch.cat([torch.lerp(first.detach(), first, gamma), rest], dim=-1)
