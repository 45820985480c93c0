"""Which tiers may serve a request, and how long it may take."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal, NamedTuple

from tierserve.errors import InvalidRequest, UnknownModel
from tierserve.model.lineup import Lineup
from tierserve.scheduling.budget import Budget
from tierserve.serving.options import Options

RoutingReason = Literal["explicit", "budget", "default"]


class TierRange(NamedTuple):
    min_tier: int
    max_tier: int
    budget: Budget
    reason: RoutingReason


@dataclass(frozen=True)
class ServedModel:
    """The served name, and the tier and budget of a request that names neither."""

    lineup: Lineup
    name: str
    default_tier: int
    default_budget: Budget = field(default_factory=Budget)

    @property
    def model_names(self) -> list[str]:
        return [self.name, *(f"{self.name}:{tier.name}" for tier in self.lineup.tiers)]

    def tier_suffix(self, model: str | None) -> str | None:
        """The TIER of NAME:TIER. A name may have colons of its own."""
        if not model or model == self.name:
            return None
        name, _, tier = model.rpartition(":")
        tiers = {"auto", "low", "max", *(known.name.lower() for known in self.lineup.tiers)}
        if name != self.name or tier.lower() not in tiers:
            message = f"Unknown model {model[:128]!r}: leave it out, or use one of {', '.join(self.model_names)}."
            raise UnknownModel(message, "model")
        return tier

    def tier_range(self, options: Options) -> TierRange:
        pinned, tiers = self._pinned(options), self.lineup.tiers
        lowest = (tiers[0] if options.min_tier is None else self.lineup.tier(options.min_tier, "min_tier")).index
        highest = (tiers[-1] if options.max_tier is None else self.lineup.tier(options.max_tier, "max_tier")).index
        if lowest > highest:
            raise InvalidRequest(f"min_tier {options.min_tier!r} is above max_tier {options.max_tier!r}.", "min_tier")
        budget = self._budget(options)
        if pinned is not None:
            if not lowest <= pinned <= highest:
                raise InvalidRequest("tier lies outside min_tier and max_tier: give the tier or the bounds.", "tier")
            return TierRange(pinned, pinned, budget, "explicit")
        if budget:
            return TierRange(lowest, highest, budget, "budget")
        tier = min(max(self.default_tier, lowest), highest)
        return TierRange(tier, tier, budget, "default")

    def _pinned(self, options: Options) -> int | None:
        names = [name for name in (options.tier, self.tier_suffix(options.model)) if name is not None]
        tiers = {None if name.lower() == "auto" else self.lineup.tier(name).index for name in names}
        if len(tiers) > 1:
            message = f"tier {options.tier!r} and model {options.model!r} disagree: give one of them."
            raise InvalidRequest(message, "tier")
        return next(iter(tiers), None)

    def _budget(self, options: Options) -> Budget:
        on_miss = options.on_budget_miss
        budget = Budget(
            seconds(options.latency_budget_ms),
            seconds(options.ttft_budget_ms),
            seconds(options.tpot_budget_ms),
            on_miss,
        )
        # Background work has no deadline unless it asks for one.
        return budget if budget or options.priority > 0 else replace(self.default_budget, on_miss=on_miss)


def seconds(milliseconds: float | None) -> float:
    return inf if milliseconds is None else max(milliseconds / 1000, 1e-9)
