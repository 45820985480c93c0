"""The distributions that tiers are distilled towards: one model's, or a mixture of the tiers' own."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tierserve_train.learning.losses import Head, SoftTargets

# Both values are the paper's.
LOG_FLOOR = math.log(1e-9)  # of a mixture's probabilities
ENTROPY_SHARE = 0.7  # the entropy of the oracle's weights, as a share of the greatest possible


def single(head: Head, temperature: float) -> SoftTargets:
    head = head.detached()
    return lambda rows: head.logits(rows).div_(temperature).log_softmax(-1)


def mixture(
    heads: Sequence[Head], shares: Sequence[float], beta: float, targets: Tensor, temperature: float
) -> SoftTargets:
    """For each token, a head's weight is in proportion to its share times its probability of the target to the `beta`.

    An ensemble has a `beta` of 0, and the oracle has equal shares.
    """
    heads = [head.detached() for head in heads]

    def teacher_logprobs(rows: slice) -> Tensor:
        labels = targets[rows, None].clamp(min=0)
        mixed = total = torch.tensor(-math.inf, device=targets.device)
        for head, share in zip(heads, shares, strict=True):
            logits = head.logits(rows)
            weight = math.log(share) + beta * (logits.gather(1, labels) - logits.logsumexp(-1, keepdim=True))
            mixed = torch.logaddexp(mixed, logits.div_(temperature).log_softmax(-1).add_(weight))
            total = torch.logaddexp(total, weight)
        return mixed.sub_(total).clamp_(min=LOG_FLOOR)

    return teacher_logprobs


def oracle_beta(logprobs: Tensor, total: Callable[[Tensor], Tensor]) -> float:
    """The `beta` that gives the weights the entropy that ENTROPY_SHARE asks for, by bisection on its logarithm.

    `logprobs` is [this rank's scored targets, tiers], and `total` sums over the ranks.
    """
    wanted, low, high = ENTROPY_SHARE * math.log(logprobs.shape[1]), -10.0, 10.0
    for _ in range(20):
        middle = (low + high) / 2
        entropies = torch.special.entr((math.exp(middle) * logprobs).softmax(1)).sum(1)
        low, high = (middle, high) if total((entropies - wanted).sum()) > 0 else (low, middle)
    return math.exp((low + high) / 2)
