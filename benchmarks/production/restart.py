"""A rolling restart of two replicas behind HAProxy, under load.

Nobody tells the proxy: each replica just gets a SIGTERM, and the other carries all the load until it is back.
"""

import asyncio
from collections import Counter
from contextlib import ExitStack
from itertools import takewhile

import uvloop

from benchmarks.figures import Figure
from benchmarks.production.replicas import Replicas
from benchmarks.production.trial import LARGE_MODEL, TYPICAL_CALL, Options, capacity, idle_latency, percent_kept
from tierserve.bench.client import Target
from tierserve.bench.load import replay
from tierserve.bench.result import Result
from tierserve.bench.workload import poisson

MODELS = [LARGE_MODEL]
LOAD = 0.5  # of what one replica can serve at the top tier with no regard for latency
BUDGET = 2  # times the idle latency at the top tier
LONGEST = 600


def run(options: Options) -> list[Figure]:
    with ExitStack() as stack:
        pair = Replicas(options, stack)
        alone = Target(pair.first[0].url)
        rate, idle = LOAD * capacity(alone, "max", options.scale), idle_latency(alone)

        async def load_and_roll() -> list[Result]:
            schedule = poisson(round(rate * LONGEST), rate, TYPICAL_CALL.prompt_length, TYPICAL_CALL.output)
            calls = (
                call.with_fields(latency_budget_ms=1000 * BUDGET * idle, stream=bool(index % 2))
                for index, call in enumerate(takewhile(lambda _: not pair.rolled.is_set(), schedule))
            )
            target = Target(pair.proxy.url, stream=False, timeout=60)
            return (await asyncio.gather(replay(target, calls), asyncio.to_thread(pair.roll)))[0]

        results = uvloop.run(load_and_roll())
        rolling = pair.figures()

    tokens = sum(result.tokens for result in results)
    errors = Counter(result.error for result in results if result.status != "ok")
    return [
        Figure("requests", len(results)),
        Figure("requests a second", rate),
        Figure("budget, ms", 1000 * BUDGET * idle),
        *rolling,
        Figure("failed requests", errors.total(), at_most=0),
        *(Figure(f"  {error}", count, at_most=0) for error, count in errors.most_common()),
        Figure("budgets kept, %", percent_kept(results), at_least=95),
        Figure("tokens at the top tier, %", 100 * sum(r.tier_tokens.get("max", 0) for r in results) / max(tokens, 1)),
    ]
