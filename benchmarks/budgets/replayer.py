"""Replays workloads at a server over HTTP, and leaves out the time that cannot change what is kept."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from tierserve.bench.client import Target
from tierserve.bench.load import replay
from tierserve.bench.result import Result
from tierserve.bench.workload import Call

Replay = Callable[[Sequence[Call]], list[Result]]

ROUTER_MEMORY = 3  # mean budgets of idleness that a router gets between requests, and before a point
GRACE = 0.1  # seconds, so that a call that is given up is plainly late
HANG_UP_DELAY = 1.5  # seconds; llama-server looks for closed connections once a second


def budget(call: Call) -> float:
    return float(call.fields.get("latency_budget_ms", 0)) / 1000


def until_last_deadline(calls: Sequence[Call]) -> list[Call]:
    """Gives up on all calls at once, when no budget can be kept any more. An overloaded server need not drain."""
    if not all(map(budget, calls)):
        return list(calls)
    end = max(call.arrival + budget(call) for call in calls) + GRACE
    return [replace(call, abandon_after=call.abandon_after or end - call.arrival) for call in calls]


class Replayer:
    """With no choice of tier, idle time changes nothing, so all of it is skipped. A router keeps some."""

    def __init__(self, target: Target, routes: bool = True) -> None:
        self.target, self.routes = target, routes
        self._idle_since = time.monotonic()

    def __call__(self, calls: Sequence[Call]) -> list[Result]:
        if self.routes and any("tier" not in call.fields for call in calls):
            gap = ROUTER_MEMORY * fmean([budget(call) for call in calls if budget(call)] or [0])
            time.sleep(max(self._idle_since + gap - time.monotonic(), 0))
        else:
            gap, calls = 0, until_last_deadline(calls)
        results = asyncio.run(replay(self.target, calls, longest_gap=gap))
        if any(result.status == "abandoned" for result in results):
            # The step in progress would take the cores from the next point. An answer shows that it is over.
            time.sleep(HANG_UP_DELAY)
            asyncio.run(replay(self.target, [Call(0, 1, 1)]))
        self._idle_since = time.monotonic()
        return results
