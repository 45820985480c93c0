"""A workload is a list of calls in order of arrival. These functions make and reshape such lists."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tierserve.errors import TierserveError

# Every vocabulary has these ids, and keeps its special tokens elsewhere.
PLAIN_IDS = range(32, 240)


@dataclass(frozen=True)
class Call:
    """One request. Times are in seconds."""

    arrival: float  # after the start of the run
    prompt: int | Sequence[int]  # token ids, or how many random ones
    output: int  # tokens to write
    fields: Mapping[str, Any] = field(default_factory=dict)  # added to the body; None removes a field
    abandon_after: float | None = None  # the client hangs up this long after sending

    @property
    def prompt_length(self) -> int:
        return self.prompt if isinstance(self.prompt, int) else len(self.prompt)

    def prompt_ids(self) -> list[int]:
        """Random ids are new each time, so that no run finds the prompts of the last in a prefix cache."""
        return random.choices(PLAIN_IDS, k=self.prompt) if isinstance(self.prompt, int) else list(self.prompt)

    def with_fields(self, **fields: Any) -> "Call":
        return replace(self, fields={**self.fields, **fields})


def poisson(count: int, rate: float, prompt: int, output: int, seed: int = 0) -> list[Call]:
    """Calls of one size that arrive independently, `rate` a second on average."""
    rng = random.Random(seed)
    calls, now = [], 0.0
    for _ in range(count):
        calls.append(Call(now, prompt, output))
        now += rng.expovariate(1.0)
    return at_rate(calls, rate) if count > 1 else calls


def mean_rate(calls: Sequence[Call]) -> float:
    span = calls[-1].arrival - calls[0].arrival if calls else 0.0
    if span <= 0:
        raise TierserveError("A rate needs requests that arrive at two or more different times. Use more requests.")
    return (len(calls) - 1) / span


def at_rate(calls: Sequence[Call], rate: float) -> list[Call]:
    """Stretches time so that `rate` calls arrive a second on average, in the same pattern, the first at zero."""
    stretch = mean_rate(calls) / rate
    return [replace(call, arrival=(call.arrival - calls[0].arrival) * stretch) for call in calls]


def lasting(calls: Sequence[Call], seconds: float) -> list[Call]:
    """Repeats the calls, whole and at the same rate, until they last about `seconds` or more."""
    lap = len(calls) / mean_rate(calls)
    laps = max(1, round(seconds / lap))
    return [replace(call, arrival=call.arrival + done * lap) for done in range(laps) for call in calls]


def with_bursts(calls: Sequence[Call], factor: float, seconds: float, count: int = 1, seed: int = 0) -> list[Call]:
    """Adds `count` evenly spaced bursts. In each, for `seconds`, calls come at `factor` times the former mean rate.

    The added calls are copies of the others, drawn at random.
    """
    rng = random.Random(seed)
    added = round((factor - 1) * mean_rate(calls) * seconds)
    gap = (calls[-1].arrival - calls[0].arrival) / (count + 1)
    starts = [calls[0].arrival + gap * (index + 1) for index in range(count)]
    extra = [replace(rng.choice(calls), arrival=at + rng.uniform(0, seconds)) for at in starts for _ in range(added)]
    return merge(calls, extra)


def with_fields(calls: Sequence[Call], **fields: Any) -> list[Call]:
    return [call.with_fields(**fields) for call in calls]


def with_budgets(calls: Sequence[Call], latency: Callable[[int, int], float], multiple: float) -> list[Call]:
    """Allows each call `multiple` times `latency(prompt length, output length)`, which is in seconds."""
    return [
        call.with_fields(latency_budget_ms=round(1000 * multiple * latency(call.prompt_length, call.output), 3))
        for call in calls
    ]


def merge(*workloads: Sequence[Call]) -> list[Call]:
    return sorted((call for calls in workloads for call in calls), key=lambda call: call.arrival)
