"""Ten times the load that the lowest tier can serve, for a minute.

Nine requests in ten ask to be rejected if their budget cannot be kept, and the tenth asks to be cut short.
"""

import multiprocessing
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import uvloop

from benchmarks.production.trial import (
    LARGE_MODEL,
    TYPICAL_CALL,
    Figure,
    Options,
    capacity,
    idle_figures,
    idle_latency,
    percent_kept,
    settle,
)
from tierserve.bench.load import replay, saturate
from tierserve.bench.result import Result
from tierserve.bench.wire import Target
from tierserve.bench.workload import poisson

MODEL = LARGE_MODEL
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
        # From a process of its own, or the probes would time the load generator.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            probing = pool.apply_async(_probe, (server.port, seconds))
            start = time.monotonic()
            results = uvloop.run(replay(target, calls))
            recovery = _recovered_at(target, idle) - start - results[-1].sent
            health, metrics, failed_probes = probing.get()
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
        Figure("failed probes", failed_probes, at_most=0),
        Figure("/health, slowest ms", max(health), at_most=100),
        Figure("/metrics, median ms", float(np.median(metrics))),
        Figure("/metrics, 99th percentile ms", float(np.percentile(metrics, 99)), at_most=10),
        Figure("/metrics, slowest ms", max(metrics)),
        Figure("normal latency and the top tier again after, s", recovery, at_most=5),
        *idle_figures(after),
    ]


def _probe(port: int, seconds: float) -> tuple[list[float], list[float], int]:
    """Asks twenty times a second, as a gateway does. Gives the milliseconds of both routes, and the failures."""
    times: dict[str, list[float]] = {"/health": [], "/metrics": []}
    failures, end = 0, time.monotonic() + seconds
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        while time.monotonic() < end:
            for path, taken in times.items():
                time.sleep(0.025)
                start = time.monotonic()
                connection.request("GET", path)
                response = connection.getresponse()
                response.read()
                taken.append(1000 * (time.monotonic() - start))
                failures += response.status != 200
    return times["/health"], times["/metrics"], failures


def _recovered_at(target: Target, idle: float) -> float:
    """When the first request ends that is served as an idle server would, giving up after 20 s."""
    call = TYPICAL_CALL.with_fields(latency_budget_ms=1000 * BUDGET * idle, on_budget_miss="reject")

    def normal(result: Result) -> bool:
        return result.status == "ok" and result.latency <= NORMAL * idle and list(result.tier_tokens) == ["max"]

    deadline = time.monotonic() + 20
    while time.monotonic() < deadline and not normal(*uvloop.run(saturate(target, [call], 1))):
        time.sleep(0.05)
    return time.monotonic()
