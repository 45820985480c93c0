"""50,000 requests at a ladder, in all four protocols and with tools, among bad neighbours.

A tenth are abandoned, a tenth are malformed, and one in a hundred comes from a bad neighbour.

No client knows how much was written for a request that it abandoned. So in each round those have a tier to
themselves, the top or the bottom in turn, and the counters of all other tiers must equal the clients' totals.
"""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.figures import Figure
from benchmarks.harness import Server
from benchmarks.production.clients import FAULTS, send, session_for
from benchmarks.production.neighbours import Neighbour, misbehave, neighbours
from benchmarks.production.traffic import ROUTES, Errand, errands
from benchmarks.production.trial import Options, idle_figures, on_a_ladder, probing, settle, total
from tierserve.bench.client import Target
from tierserve.bench.load import tier_names

MODELS = ()
REQUESTS, ROUNDS, CLIENTS = 50_000, 10, 64
SHORTEST_ROUND = 1000
NEIGHBOUR_SHARE = 0.01
TIMEOUTS = ("--header-timeout", 5, "--body-timeout", 5)  # or each round would end with a minute's wait
KV_CACHE_MB = 32  # small enough to fill in the warm-up round, and to be evicted from ever after

# What the clients' totals are compared with: a metric, and the outcomes to sum.
COUNTERS = {
    "answered choices": ("requests_total", ("completed", "truncated")),
    "refused choices": ("requests_total", ("rejected", "queue_full")),
    "budgets met": ("budgets_total", ("met",)),
    "budgets missed": ("budgets_total", ("missed",)),
    "prompt tokens": ("prompt_tokens_total", ()),
    "cached prompt tokens": ("cached_prompt_tokens_total", ()),
    "generated tokens": ("generation_tokens_total", ()),
}


def run(options: Options) -> list[Figure]:
    rng = random.Random(0)
    seen: Counter[str] = Counter()
    counted: Counter[str] = Counter()
    memory = []
    rounds = min(max(round(REQUESTS * options.scale / SHORTEST_ROUND), 2), ROUNDS)
    count = round(REQUESTS * options.scale / rounds)
    with (
        on_a_ladder(options) as options,
        options.serve("--kv-cache-mb", KV_CACHE_MB, *TIMEOUTS) as server,
        probing(server) as probes,
    ):
        tiers = uvloop.run(tier_names(Target(server.url)))
        before, start = server.metrics(), time.monotonic()
        for index in range(rounds):
            doomed, others = (tiers[0], tiers[1:]) if index % 2 else (tiers[-1], tiers[:-1])
            bad = neighbours(rng, round(count * NEIGHBOUR_SHARE), doomed)
            pending = [*errands(rng, count - len(bad), others, doomed), *bad]
            rng.shuffle(pending)
            uvloop.run(_round(server, iter(pending), seen))
            after = settle(server)
            _count({series: after[series] - before[series] for series in after}, others, counted)
            memory.append(sum(sizes := _memory(server)))
            by_process = " + ".join(f"{size / 1e6:.0f}" for size in sizes)
            print(f"Round {index + 1} of {rounds}: {by_process} = {memory[-1] / 1e6:.0f} MB", flush=True)
            before = after
        seconds = time.monotonic() - start

    abandoned = total(after, "requests_total", outcome="aborted")
    return [
        Figure("requests", seen["requests"]),
        *(Figure(f"  {kind}", seen[kind], at_least=1) for kind in (*ROUTES, "with tools", "bad neighbours")),
        Figure("requests a second", seen["requests"] / seconds),
        *(Figure(fault, seen[fault], at_most=0) for fault in FAULTS),
        Figure("failed probes", probes.failures, at_most=0),
        Figure("/health, 99th percentile ms", float(np.percentile(probes.health, 99))),
        Figure("/health, slowest ms", max(probes.health), at_most=300),
        *idle_figures(after),
        Figure("memory after warm-up, MB", memory[0] / 1e6),
        Figure("memory at the end, MB", memory[-1] / 1e6),
        Figure(
            "memory's greatest change after warm-up, %",
            max(100 * abs(size / memory[0] - 1) for size in memory),
            at_most=5,
        ),
        *(Figure(f"counter: {name}", counted[name], seen[name], seen[name]) for name in COUNTERS),
        Figure("counter: 400s and 404s", _errors(after), seen["malformed"], seen["malformed"]),
        # A client may hang up before its request is read, or just after it is answered.
        Figure("counter: aborted", abandoned, 1, seen["abandoned"]),
    ]


def _memory(server: Server) -> list[int]:
    """What each of its processes has allocated, the HTTP process first. Forked workers split the pages they share."""
    rollups = (Path(f"/proc/{each.pid}/smaps_rollup") for each in (server.process, *server.process.children(True)))
    return [1024 * int(size) for path in rollups for size in re.findall(r"Pss_Anon: *(\d+)", path.read_text())]


def _errors(metrics: dict[str, float]) -> float:
    return sum(total(metrics, "http_errors_total", status=status) for status in ("400", "404"))


def _count(change: dict[str, float], tiers: list[str], counted: Counter[str]) -> None:
    for name, (metric, outcomes) in COUNTERS.items():
        for labels in [{"outcome": outcome} for outcome in outcomes] or [{}]:
            counted[name] += round(sum(total(change, metric, tier=tier, **labels) for tier in tiers))


async def _round(server: Server, pending: Iterator[Errand | Neighbour], seen: Counter[str]) -> None:
    target = Target(server.url, timeout=60)

    async def client() -> None:
        for each in pending:
            if isinstance(each, Errand):
                await send(session, target, each, seen)
            else:  # beside the other clients, and not in place of one
                tasks.create_task(misbehave(server.port, each, seen))

    async with session_for(target) as session, asyncio.TaskGroup() as tasks:
        for _ in range(CLIENTS):
            tasks.create_task(client())
