"""The one place where rotary angles are worked out. A back end or a trainer only reads the table."""

import torch
from torch import Tensor

from tierserve.model.spec import Rotary, Spec


def rotary_table(spec: Spec, rotary: Rotary, length: int, device: torch.device | None = None) -> Tensor:
    """[rows, head_dim] in float32: the cosines of a position, then its sines. Feature j pairs with j + head_dim / 2.

    Pairs that do not rotate come last, with an angle of zero. A model with a `short_context` has the rows for
    sequences up to that length first, and those for longer ones after them.
    """
    parts = [(rotary.divisors, spec.short_context or length)]
    if spec.short_context:
        parts.append((rotary.long_divisors or rotary.divisors, length))
    return torch.cat([_rows(spec, rotary, divisors, count, device) for divisors, count in parts])


def paired_order(head_dim: int, rotary: Rotary) -> list[int]:
    """Reorders a head's features to pair as the table does. Queries and keys both get it, so scores do not change."""
    half, still = rotary.features // 2, range(rotary.features, head_dim)
    return [*range(half), *still[: len(still) // 2], *range(half, 2 * half), *still[len(still) // 2 :]]


def _rows(spec: Spec, rotary: Rotary, divisors: tuple[float, ...], count: int, device: torch.device | None) -> Tensor:
    # The angles are no more exact than float32, as in training.
    precision = torch.bfloat16 if spec.rope_rounding == "bfloat16" else torch.float32
    frequencies = rotary.theta ** (-torch.arange(0, rotary.features, 2, device=device) / rotary.features)
    if divisors:
        frequencies /= torch.tensor(divisors, device=device)
    angles = torch.arange(count, device=device).to(precision)[:, None] * frequencies.to(precision)
    still = torch.zeros(count, (spec.head_dim - rotary.features) // 2, device=device)
    return torch.cat([angles.cos().float() * rotary.scale, still + 1, angles.sin().float() * rotary.scale, still], 1)
