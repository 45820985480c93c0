"""A request as the router sees it: work left, time left, and the tiers it may take."""

from dataclasses import dataclass
from math import inf

from tierserve.scheduling.budget import Budget

PLANNED_SHARE = 0.96  # of a budget; margins on the time left shrink to nothing with it, and a reply has yet to be sent


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    budget: Budget
    arrival: float
    prompt_length: int
    max_tokens: int
    cached: list[int]  # by tier, prompt tokens that the prefix cache held on arrival
    priority: int = 0
    open_ended: bool = False  # it may stop before `max_tokens`
    share: float = 0.0  # of the KV pool or of the running places, whichever is more
    floor: int = 0  # the lowest tier that it may still move to
    tier: int = 0

    generated: int = 0  # counting a token that is launched but not yet known
    computed: int = 0  # tokens whose KV it holds
    running: bool = False
    first_token_at: float = inf

    # Set by the router.
    idle_tier: int = 0  # what an idle server would give it
    late: bool = False  # its budget is lost, so it no longer holds others back
    horizon: int = 0  # with a foreground budget, it is planned at its tier for this many tokens...
    deadline: float = inf  # ...which must be by then, to leave time for the rest at its floor
    forecast: float = 0.0  # of its latency, on arrival and before any correction

    @property
    def background(self) -> bool:
        return self.priority > 0

    @property
    def guarded(self) -> bool:
        """Whether other work must make way for its budget."""
        return self.horizon > 0 and not self.late

    @property
    def first_token_due(self) -> float:
        return inf if self.generated else self.arrival + PLANNED_SHARE * self.budget.first_token

    @property
    def last_token_due(self) -> float:
        return self.arrival + PLANNED_SHARE * self.budget.total

    def due(self, tokens: int) -> float:
        """When the per-token budget wants this many tokens written."""
        return self.first_token_at + PLANNED_SHARE * self.budget.per_token * max(tokens - 1, 1)
