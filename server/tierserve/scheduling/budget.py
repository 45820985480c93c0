"""How long a request may take. Times are in seconds, and infinity stands for no limit."""

from dataclasses import dataclass
from math import inf
from typing import Literal

OnMiss = Literal["best_effort", "reject", "truncate"]


@dataclass(frozen=True)
class Budget:
    total: float = inf  # from arrival to the last token
    first_token: float = inf
    per_token: float = inf  # on average, after the first
    on_miss: OnMiss = "best_effort"

    def __bool__(self) -> bool:
        return min(self.total, self.first_token, self.per_token) < inf

    def met(self, to_first: float, to_last: float, tokens: int) -> bool:
        """Whether an answer kept the budget, given the times from its arrival to its first and last tokens."""
        pace = (to_last - to_first) / max(tokens - 1, 1)
        return to_last <= self.total and to_first <= self.first_token and pace <= self.per_token
