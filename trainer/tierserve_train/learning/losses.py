"""Losses over the logits that never keep the logits.

One tier's logits outweigh all its other activations. So they are made a slice of rows at a time, turned at once
into the gradients of the features and the readout, and dropped.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

IGNORED = -100  # a target that counts in no loss
LOGITS_AT_ONCE = 2**26

# Maps float32 logits to the summed terms of a loss, and the gradient of their total.
Loss = Callable[[Tensor], tuple[Tensor, Tensor]]
Criterion = Callable[[slice], Loss]  # gives the loss of some rows, which every head then uses
SoftTargets = Callable[[slice], Tensor]  # gives a teacher's log-probabilities for some rows


class Head(NamedTuple):
    """The two factors of a tier's logits."""

    features: Tensor  # [rows, width]
    matrix: Tensor  # [vocabulary, width]

    def logits(self, rows: slice) -> Tensor:
        return (self.features[rows] @ self.matrix.T).float()

    def detached(self) -> "Head":
        """In the type of matrix products."""
        return Head(*(part.detach().to(working_dtype(self.features)) for part in self))

    def slices(self) -> list[slice]:
        length = max(1, LOGITS_AT_ONCE // len(self.matrix))
        return [slice(start, start + length) for start in range(0, len(self.features), length)]


def working_dtype(x: Tensor) -> torch.dtype:
    """The type of matrix products where `x` lives."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class _ReadoutLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, criterion: Criterion, learning: bool, *factors: Tensor) -> tuple[Tensor, ...]:
        given = list(map(Head, factors[::2], factors[1::2]))
        heads = [head.detached() for head in given]
        gradients = [Head(torch.empty_like(x), torch.zeros_like(matrix)) for x, matrix in given if learning]
        terms: list[list[Tensor]] = [[] for _ in heads]
        for rows in heads[0].slices():
            loss = criterion(rows)
            for index, head in enumerate(heads):
                values, gradient = loss(head.logits(rows))
                terms[index].append(values)
                if learning:
                    gradient = gradient.to(head.matrix.dtype)
                    gradients[index].features[rows] = gradient @ head.matrix
                    gradients[index].matrix.add_(gradient.T @ head.features[rows])
                del gradient  # before the next logits are made
        sums = torch.stack([torch.stack(each).sum(0) for each in terms])
        ctx.save_for_backward(*chain(*gradients))
        ctx.mark_non_differentiable(sums)
        return sums.sum(1), sums

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[index // 2] for index, gradient in enumerate(ctx.saved_tensors))


def readout_loss(heads: Sequence[Head], criterion: Criterion) -> tuple[Tensor, Tensor]:
    """The criterion of each head, summed over rows: the totals, which have a gradient, and their terms."""
    totals, terms = _ReadoutLoss.apply(criterion, torch.is_grad_enabled(), *chain(*heads))  # type: ignore[no-untyped-call]
    return totals, terms


def cross_entropy(targets: Tensor, z_loss: float) -> Criterion:
    """Its terms are the cross-entropy and the z loss."""

    def criterion(rows: slice) -> Loss:
        weights, labels = (targets[rows, None] != IGNORED).float(), targets[rows, None].clamp(min=0)

        def loss(logits: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = logits.log_softmax(-1)
            surprise = -logprobs.gather(1, labels)
            log_sum = logits.gather(1, labels) + surprise
            gradient = logprobs.exp_().mul_(weights * (1 + 2 * z_loss * log_sum)).scatter_add_(1, labels, -weights)
            return (weights * torch.cat([surprise, z_loss * log_sum**2], dim=1)).sum(0), gradient

        return loss

    return criterion


def distillation(teacher_logprobs: SoftTargets, targets: Tensor, direction: str, temperature: float) -> Criterion:
    """Its one term is the KL divergence from the teacher."""
    forward_share = {"forward": 1.0, "symmetric": 0.5, "reverse": 0.0}[direction]

    def criterion(rows: slice) -> Loss:
        counted, teacher = (targets[rows, None] != IGNORED).float(), teacher_logprobs(rows)
        p = teacher.exp()

        def loss(logits: Tensor) -> tuple[Tensor, Tensor]:
            student = logits.div_(temperature).log_softmax(-1)
            gap, q = student - teacher, student.exp_()
            divergence, gradient = -torch.mul(p, gap, out=logits).sum(-1, keepdim=True), torch.sub(q, p, out=logits)
            if forward_share < 1:
                reverse = (q * gap).sum(-1, keepdim=True)
                divergence = torch.lerp(reverse, divergence, forward_share)
                gradient = torch.lerp(q * (gap - reverse), gradient, forward_share)
            return temperature**2 * (divergence * counted).sum(0), gradient.mul_(temperature * counted)

        return loss

    return criterion


def target_logprobs(head: Head, targets: Tensor) -> Tensor:
    """[rows, 2]: the log-probability of each target, and of the likeliest token in its place."""
    result = torch.empty(len(targets), 2, device=targets.device)
    for rows in head.slices():
        logprobs = head.logits(rows).log_softmax(-1)
        own = logprobs.gather(1, targets[rows, None].clamp(min=0))
        result[rows] = torch.cat([own, logprobs.amax(1, keepdim=True)], dim=1)
    return result
