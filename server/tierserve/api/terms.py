"""A request's terms: which tiers may serve it, and how long it may take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, nan
from typing import Literal, NamedTuple

from tierserve.api.errors import ApiError
from tierserve.api.limits import MAX_BUDGET_MS
from tierserve.api.schemas import Generation
from tierserve.errors import InvalidRequest
from tierserve.model.lineup import Lineup
from tierserve.scheduling.budget import Budget

Reason = Literal["explicit", "budget", "default"]


class Terms(NamedTuple):
    min_tier: int
    max_tier: int
    budget: Budget
    reason: Reason


@dataclass(frozen=True)
class Offer:
    """What the server is called, and what it gives to a request that asks for nothing."""

    lineup: Lineup
    name: str
    default_tier: int
    default_budget: Budget

    @property
    def model_names(self) -> list[str]:
        return [self.name, *(f"{self.name}:{tier.name}" for tier in self.lineup.tiers)]

    def tier_in(self, model: str | None) -> str | None:
        """The TIER of NAME:TIER. A name may have colons of its own."""
        if not model or model == self.name:
            return None
        name, _, tier = model.rpartition(":")
        tiers = {"auto", "low", "max", *(known.name.lower() for known in self.lineup.tiers)}
        if name != self.name or tier.lower() not in tiers:
            message = f"Unknown model {model[:128]!r}: leave it out, or use one of {', '.join(self.model_names)}."
            raise ApiError(404, message, "model_not_found", param="model")
        return tier

    def terms(self, body: Generation, headers: Mapping[str, str]) -> Terms:
        pinned = self._pinned(body)
        lowest = 0 if body.min_tier is None else self.lineup.tier(body.min_tier, "min_tier").index
        highest = self.lineup.tiers[-1] if body.max_tier is None else self.lineup.tier(body.max_tier, "max_tier")
        if lowest > highest.index:
            raise InvalidRequest(f"min_tier {body.min_tier!r} is above max_tier {body.max_tier!r}.", "min_tier")
        budget = self._budget(body, headers)
        if pinned is not None:
            if not lowest <= pinned <= highest.index:
                raise InvalidRequest("tier lies outside min_tier and max_tier: give the tier or the bounds.", "tier")
            return Terms(pinned, pinned, budget, "explicit")
        if budget:
            return Terms(lowest, highest.index, budget, "budget")
        tier = min(max(self.default_tier, lowest), highest.index)
        return Terms(tier, tier, budget, "default")

    def _pinned(self, body: Generation) -> int | None:
        names = [name for name in (body.tier, self.tier_in(body.model)) if name is not None]
        tiers = {None if name.lower() == "auto" else self.lineup.tier(name).index for name in names}
        if len(tiers) > 1:
            raise InvalidRequest(f"tier {body.tier!r} and model {body.model!r} disagree: give one of them.", "tier")
        return next(iter(tiers), None)

    def _budget(self, body: Generation, headers: Mapping[str, str]) -> Budget:
        budget = Budget(
            seconds(body.latency_budget_ms),
            seconds(body.ttft_budget_ms or _gateway_budget(headers, "ttft")),
            seconds(body.tpot_budget_ms or _gateway_budget(headers, "tpot")),
            body.on_budget_miss,
        )
        # Background work has no deadline unless it asks for one.
        return budget if budget or body.priority > 0 else replace(self.default_budget, on_miss=body.on_budget_miss)


def seconds(milliseconds: float | None) -> float:
    return inf if milliseconds is None else max(milliseconds / 1000, 1e-9)


def _gateway_budget(headers: Mapping[str, str], kind: str) -> float | None:
    name = next((name for name in (f"x-llm-d-slo-{kind}-ms", f"x-slo-{kind}-ms") if name in headers), None)
    if name is None:
        return None
    try:
        value = float(headers[name])
    except ValueError:
        value = nan
    if not 0 < value <= MAX_BUDGET_MS:
        raise InvalidRequest(f"The header {name} must be milliseconds, above 0 and at most {MAX_BUDGET_MS}.", name)
    return value
