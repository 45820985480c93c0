"""A rolling restart of two replicas behind HAProxy, under load.

Nobody tells the proxy: each replica just gets a SIGTERM, and the other carries all the load until it is back.
"""

import asyncio
import os
import threading
import time
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

import uvloop

from benchmarks.harness import Server, free_port, launch
from benchmarks.production.trial import (
    LARGE_MODEL,
    TYPICAL_CALL,
    Figure,
    Options,
    capacity,
    idle_latency,
    percent_kept,
    total,
)
from tierserve.bench.load import replay
from tierserve.bench.result import Result
from tierserve.bench.wire import Target
from tierserve.bench.workload import poisson

MODEL = LARGE_MODEL
CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
LOAD = 0.5  # of what one replica can serve at the top tier with no regard for latency
BUDGET = 2  # times the idle latency at the top tier
PAUSE = 5  # seconds before, between and after the restarts
LONGEST = 600


def run(options: Options) -> list[Figure]:
    threads = max((os.cpu_count() or 1) // 2, 1)
    with ExitStack() as stack:

        def start(port: int | None = None) -> Server:
            return stack.enter_context(options.serve("--threads", threads, port=port))

        replicas = [start(), start()]
        alone = Target(replicas[0].url)
        rate, idle = LOAD * capacity(alone, "max", options.scale), idle_latency(alone)
        port = free_port()
        ports = {"LISTEN": port, "REPLICA_A": replicas[0].port, "REPLICA_B": replicas[1].port}
        env = {name: f"127.0.0.1:{number}" for name, number in ports.items()}
        proxy = stack.enter_context(launch(["haproxy", "-db", "-f", CONFIG], port, env=env))

        done = threading.Event()
        held, statuses, renewed = [], [], []

        def roll() -> None:
            try:
                for replica in replicas:
                    time.sleep(PAUSE * options.scale)
                    held.append(_wait_until_busy(replica))
                    replica.process.terminate()
                    statuses.append(replica.process.wait(60))
                    renewed.append(start(replica.port))
                    time.sleep(1)  # for the proxy's next check
                time.sleep(PAUSE * options.scale)
            finally:
                done.set()

        async def load_and_roll() -> list[Result]:
            schedule = poisson(round(rate * LONGEST), rate, TYPICAL_CALL.prompt_length, TYPICAL_CALL.output)
            calls = (
                call.with_fields(latency_budget_ms=1000 * BUDGET * idle, stream=bool(index % 2))
                for index, call in enumerate(takewhile(lambda _: not done.is_set(), schedule))
            )
            target = Target(proxy.url, stream=False, timeout=60)
            return (await asyncio.gather(replay(target, calls), asyncio.to_thread(roll)))[0]

        results = uvloop.run(load_and_roll())
        served = [total(replica.metrics(), "requests_total", outcome="completed") for replica in renewed]

    tokens = sum(result.tokens for result in results)
    return [
        Figure("requests", len(results)),
        Figure("requests a second", rate),
        Figure("budget, ms", 1000 * BUDGET * idle),
        Figure("running in the replicas at their SIGTERM", sum(held)),
        Figure("seconds for a replica to start", max(replica.startup for replica in renewed)),
        Figure("replicas that exited with status 0", statuses.count(0), at_least=2),
        Figure("new replicas that served requests", sum(map(bool, served)), at_least=2),
        Figure("failed requests", sum(result.status != "ok" for result in results), at_most=0),
        Figure("budgets kept, %", percent_kept(results), at_least=95),
        Figure("tokens at the top tier, %", 100 * sum(r.tier_tokens.get("max", 0) for r in results) / max(tokens, 1)),
    ]


def _wait_until_busy(replica: Server) -> float:
    """To stop an idle replica would show nothing. Gives the number of requests that it is running."""
    deadline = time.monotonic() + 10
    while not (running := total(replica.metrics(), "requests_running")) and time.monotonic() < deadline:
        time.sleep(0.01)
    return running
