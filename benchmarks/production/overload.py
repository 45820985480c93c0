"""Ten times the load that the lowest tier can serve, for a minute.

Nine requests in ten ask to be rejected if their budget cannot be kept, and the tenth asks to be cut short.
"""

import time
from collections import Counter

import numpy as np
import uvloop

from benchmarks.figures import Figure
from benchmarks.production.trial import (
    LARGE_MODEL,
    TYPICAL_CALL,
    Options,
    capacity,
    idle_figures,
    idle_latency,
    percent_kept,
    probing,
    settle,
)
from tierserve.bench.client import Target
from tierserve.bench.load import replay, saturate
from tierserve.bench.result import Result
from tierserve.bench.workload import poisson

MODELS = [LARGE_MODEL]
FACTOR, SECONDS = 10, 60
BUDGET = 2  # times the idle latency at the top tier
NORMAL = 1.25  # as is this; one request's latency varies by nearly as much


def run(options: Options) -> list[Figure]:
    seconds = SECONDS * options.scale
    with options.serve() as server:
        target = Target(server.url, timeout=60)
        most = capacity(target, "low", seconds / 15)
        idle = idle_latency(target)
        calls = poisson(round(FACTOR * most * seconds), FACTOR * most, TYPICAL_CALL.prompt_length, TYPICAL_CALL.output)
        calls = [
            call.with_fields(latency_budget_ms=1000 * BUDGET * idle, on_budget_miss="reject" if i % 10 else "truncate")
            for i, call in enumerate(calls)
        ]
        with probing(server) as probes:
            start = time.monotonic()
            results = uvloop.run(replay(target, calls))
        recovery = _recovered_at(target, idle) - start - results[-1].sent
        after = settle(server)

    statuses = Counter(result.status for result in results)
    accepted = [r for r in results if r.call.fields["on_budget_miss"] == "reject" and r.status != "rejected"]
    refusals = [1000 * result.latency for result in results if result.status == "rejected"]
    return [
        Figure("requests a second that the lowest tier can serve", most),
        Figure("requests a second offered", len(results) / results[-1].sent),
        Figure("budget, ms", 1000 * BUDGET * idle),
        Figure("answers other than 200 and 429", statuses["failed"], at_most=0),
        Figure("accepted with reject, a second", len(accepted) / seconds),
        Figure("their budgets kept, %", percent_kept(accepted), at_least=95),
        Figure("time to a 429, median ms", float(np.median(refusals or [0]))),
        Figure("failed probes", probes.failures, at_most=0),
        Figure("/health, slowest ms", max(probes.health), at_most=100),
        Figure("/metrics, median ms", float(np.median(probes.metrics))),
        Figure("/metrics, 99th percentile ms", float(np.percentile(probes.metrics, 99)), at_most=10),
        Figure("/metrics, slowest ms", max(probes.metrics)),
        Figure("normal latency and the top tier again after, s", recovery, at_most=5),
        *idle_figures(after),
    ]


def _recovered_at(target: Target, idle: float) -> float:
    """When the first request ends that is served as an idle server would, giving up after 20 s."""
    call = TYPICAL_CALL.with_fields(latency_budget_ms=1000 * BUDGET * idle, on_budget_miss="reject")

    def normal(result: Result) -> bool:
        return result.status == "ok" and result.latency <= NORMAL * idle and list(result.tier_tokens) == ["max"]

    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and not normal(*uvloop.run(saturate(target, [call], 1))):
        time.sleep(0.05)
    return time.monotonic()
