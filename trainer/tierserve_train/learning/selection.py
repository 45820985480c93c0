"""Which tiers a step trains, and how much each counts."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from tierserve.model.spec import Spec
from tierserve_train.config import ConfigError, Objective

Item = TypeVar("Item")


def loss_weights(spec: Spec, objective: Objective) -> dict[int, float]:
    """By tier size. The default is the paper's: equal, but for a fourfold top tier where tiers nest."""
    if objective.loss_weights is not None:
        return _by_size(spec, objective.loss_weights, "loss_weights")
    favoured = None if spec.type == "dense" else spec.trained[-1]
    return {size: 4.0 if size == favoured else float(size in spec.trained) for size in spec.supported}


def distill_weights(spec: Spec, objective: Objective) -> dict[int, float]:
    if objective.distill_weights is None:
        return dict.fromkeys(spec.supported, 1.0)
    return _by_size(spec, objective.distill_weights, "distill_weights")


def select(spec: Spec, objective: Objective, seed: int, step: int) -> Sequence[int]:
    """The sizes that `step` trains, lowest first. There are none if its batch belongs to another sampled model."""

    def draw(candidates: Sequence[int]) -> list[int]:
        generator = torch.Generator().manual_seed(seed * 1000003 + step)
        return [candidates[int(torch.randint(len(candidates), (1,), generator=generator))]] if candidates else []

    if objective.sampled and draw(range(1, objective.sampled[1] + 1)) != [objective.sampled[0]]:
        return []
    weights = loss_weights(spec, objective)
    sizes = [size for size in spec.trained if weights[size]]
    match objective.selection:
        case "all":
            return sizes
        case "max":
            return sizes[-1:]
        case "random":
            return draw(sizes)
        case "sandwich":
            return sorted({sizes[0], *draw(sizes[1:-1]), sizes[-1]})
        case "max_random":
            return [*draw(sizes[:-1]), sizes[-1]]
        case "schedule":
            rules = _by_size(spec, objective.schedule, "schedule")
            return [size for size in sizes if _fires(rules[size], step)] or sizes[-1:]


def check(spec: Spec, objective: Objective) -> None:
    """Refuses an objective that does not fit the model."""
    if not any(loss_weights(spec, objective)[size] for size in spec.trained):
        raise ConfigError("objective.loss_weights trains no tier: give a trained tier a weight above 0.")
    distill_weights(spec, objective)
    if objective.schedule:
        _by_size(spec, objective.schedule, "schedule")
    if spec.type == "dense" and (objective.distill != "none" or objective.detach_trunk or spec.stage_grad_scale != 1):
        raise ConfigError(
            f"distill, detach_trunk and stage_grad_scale need nested tiers, which a {spec.family} model lacks: "
            "leave them out."
        )
    if objective.detach_trunk and spec.stage_grad_scale != 1:
        raise ConfigError("objective.detach_trunk needs model.stage_grad_scale = 1: use one or the other.")


def _fires(rule: str, step: int) -> bool:
    phase, _, period = rule.rpartition("/")
    return int(period) > 0 and (step - int(phase or 0)) % int(period) == 0


def _by_size(spec: Spec, values: Sequence[Item], key: str) -> dict[int, Item]:
    if len(values) != len(spec.supported):
        raise ConfigError(f"objective.{key} has {len(values)} entries: give {len(spec.supported)}, one for each tier.")
    return dict(zip(spec.supported, values, strict=True))
