"""The outcome of one call, as its client saw it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from tierserve.bench.workload import Call

BUDGET_FIELDS = ("latency_budget_ms", "ttft_budget_ms", "tpot_budget_ms")

Status = Literal["ok", "rejected", "abandoned", "failed"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """Times are in seconds. What a server does not report stays at its default."""

    call: Call
    status: Status  # `rejected` is a 429, and `failed` is any other error
    sent: float  # after the start of the run
    latency: float  # from sending to the end, whatever the end was
    first_token: float | None = None  # from sending; known only of streams
    lag: float = 0.0  # how long after its arrival time the call was sent
    tokens: int = 0
    tier_tokens: Mapping[str, int] = field(default_factory=dict)
    tier_changes: int = 0  # within the answer
    text: str = ""  # only if the target keeps it
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_ms: float | None = None
    needed_ms: float | None = None  # the budget that a refusal asked for
    http_status: int | None = None
    error: str = ""

    @property
    def per_token(self) -> float | None:
        if self.first_token is None or self.tokens < 2:
            return None
        return (self.latency - self.first_token) / (self.tokens - 1)

    @property
    def kept(self) -> bool | None:
        """Whether the answer came within every budget of the call. A refusal or an error is a miss.

        It is None with no budget, and for a call that was abandoned while it still had time.
        """
        total, first, pace = (float(self.call.fields.get(name) or inf) / 1000 for name in BUDGET_FIELDS)
        if min(total, first, pace) == inf:
            return None
        waited = self.latency if self.first_token is None else self.first_token
        in_time = self.latency <= total and waited <= first and (self.per_token or 0.0) <= pace
        if self.status == "abandoned" and in_time:
            return None
        return self.status == "ok" and in_time
