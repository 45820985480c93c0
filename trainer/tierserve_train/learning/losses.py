"""Losses over the logits that never keep the logits.

One tier's logits outweigh all its other activations. So they are made a slice of rows at a time, turned at once
into the gradients of the features and the readout, and dropped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

IGNORED = -100  # a target that counts in no loss
LOGITS_AT_ONCE = 2**26

# Maps the float32 logits of some rows to the summed terms of a loss, and the gradient of their total.
Criterion = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def working_dtype(x: Tensor) -> torch.dtype:
    """The type of matrix products where `x` lives."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def row_slices(rows: int, vocab_size: int) -> list[slice]:
    length = max(1, LOGITS_AT_ONCE // vocab_size)
    return [slice(start, start + length) for start in range(0, rows, length)]


class _ReadoutLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, matrix: Tensor, criterion: Criterion, learning: bool) -> tuple[Tensor, ...]:
        x, weight = features.to(working_dtype(features)), matrix.to(working_dtype(features))
        gradients = (torch.empty_like(features), torch.zeros_like(matrix)) if learning else ()
        terms = []
        for rows in row_slices(len(x), len(weight)):
            values, gradient = criterion((x[rows] @ weight.T).float(), rows)
            terms.append(values)
            if gradients:
                gradient = gradient.to(x.dtype)
                gradients[0][rows] = gradient @ weight
                gradients[1].add_(gradient.T @ x[rows])
        sums = torch.stack(terms).sum(0)
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(sums)
        return sums.sum(), sums

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * outer for gradient in ctx.saved_tensors), None, None


def readout_loss(features: Tensor, matrix: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
    """The criterion of `features @ matrix.T`, summed over rows: its total, which has a gradient, and its terms."""
    total, terms = _ReadoutLoss.apply(features, matrix, criterion, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return total, terms


def cross_entropy(targets: Tensor, z_loss: float) -> Criterion:
    """Its terms are the cross-entropy and the z loss."""
    counted, labels = (targets != IGNORED).float()[:, None], targets.clamp(min=0)[:, None]

    def criterion(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        logprobs, weights = logits.log_softmax(-1), counted[rows]
        surprise = -logprobs.gather(1, labels[rows])
        log_sum = logits.gather(1, labels[rows]) + surprise
        gradient = logprobs.exp_().mul_(weights * (1 + 2 * z_loss * log_sum)).scatter_add_(1, labels[rows], -weights)
        return (weights * torch.cat([surprise, z_loss * log_sum**2], dim=1)).sum(0), gradient

    return criterion


def distillation(features: Tensor, matrix: Tensor, targets: Tensor, direction: str, temperature: float) -> Criterion:
    """Its one term is the KL divergence from the teacher whose logits are `features @ matrix.T`."""
    features, matrix = (part.detach().to(working_dtype(features)) for part in (features, matrix))
    counted = (targets != IGNORED).float()[:, None]
    forward_share = {"forward": 1.0, "symmetric": 0.5, "reverse": 0.0}[direction]

    def criterion(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        teacher = ((features[rows] @ matrix.T).float() / temperature).log_softmax(-1)
        student = (logits / temperature).log_softmax(-1)
        gap, p, q = student - teacher, teacher.exp(), student.exp()
        forward, reverse = -(p * gap).sum(-1, keepdim=True), (q * gap).sum(-1, keepdim=True)
        divergence = torch.lerp(reverse, forward, forward_share) * counted[rows]
        gradient = torch.lerp(q * (gap - reverse), q - p, forward_share) * counted[rows]
        return temperature**2 * divergence.sum(0), temperature * gradient

    return criterion
