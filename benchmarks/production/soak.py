"""20,000 mixed requests, a tenth of them abandoned and a tenth malformed.

No client knows how much was written for a request that it abandoned. So in each round those have a tier to
themselves, the top or the bottom in turn, and the counters of all other tiers must equal the clients' totals.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import aiohttp
import orjson
import uvloop

from benchmarks.production.traffic import Errand, errands
from benchmarks.production.trial import Figure, Options, idle_figures, settle, total
from tierserve.bench.load import tier_names
from tierserve.bench.wire import Target

MODEL = None
REQUESTS, ROUNDS, CLIENTS = 20_000, 10, 64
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
    with options.serve("--kv-cache-mb", KV_CACHE_MB) as server:
        target = Target(server.url, timeout=60)
        tiers = uvloop.run(tier_names(target))
        before, start = server.metrics(), time.monotonic()
        for index in range(ROUNDS):
            doomed, others = (tiers[0], tiers[1:]) if index % 2 else (tiers[-1], tiers[:-1])
            count = round(REQUESTS * options.scale / ROUNDS)
            uvloop.run(_round(target, iter(errands(rng, count, others, doomed)), seen))
            after = settle(server)
            _count({series: after[series] - before[series] for series in after}, others, counted)
            memory.append(server.memory())
            before = after
        seconds = time.monotonic() - start

    abandoned = total(after, "requests_total", outcome="aborted")
    return [
        Figure("requests", seen["requests"]),
        Figure("requests a second", seen["requests"] / seconds),
        *(Figure(fault, seen[fault], at_most=0) for fault in ("5xx", "hung", "cut off", "wrong status")),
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


def _errors(metrics: dict[str, float]) -> float:
    return sum(total(metrics, "http_errors_total", status=status) for status in ("400", "404"))


def _count(change: dict[str, float], tiers: list[str], counted: Counter[str]) -> None:
    for name, (metric, outcomes) in COUNTERS.items():
        for labels in [{"outcome": outcome} for outcome in outcomes] or [{}]:
            counted[name] += round(sum(total(change, metric, tier=tier, **labels) for tier in tiers))


async def _round(target: Target, pending: Iterator[Errand], seen: Counter[str]) -> None:
    async def client() -> None:
        for errand in pending:
            seen.update(["requests", errand.kind])
            patience = asyncio.timeout(errand.patience)
            try:
                async with patience, session.post(target.route(errand.route), data=errand.body) as response:
                    await _read(errand, response, seen)
            except TimeoutError:
                seen["hung"] += not patience.expired()
            except aiohttp.ClientError:
                seen["cut off"] += 1

    async with target.session() as session:
        session.headers["Content-Type"] = "application/json"
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def _read(errand: Errand, response: aiohttp.ClientResponse, seen: Counter[str]) -> None:
    if errand.kind == "abandoned" and response.ok:
        await response.content.readany()
        response.close()
        return
    data = await response.read()
    if response.status not in ((400, 404) if errand.kind == "malformed" else (200, 429)):
        fault = "5xx" if response.status >= 500 else "wrong status"
        seen[fault] += 1
        if seen[fault] <= 3:
            print(f"{errand.body[:500]!r} got {response.status} {data[:500]!r}")
    elif response.status == 429:
        request = orjson.loads(errand.body)
        prompt = request.get("prompt")
        prompts = len(prompt) if isinstance(prompt, list) and isinstance(prompt[0], str) else 1
        seen["refused choices"] += prompts * request.get("n", 1)
    elif response.content_type == "text/event-stream":
        *events, last = (event.removeprefix(b"data: ") for event in data.strip().split(b"\n\n"))
        seen["cut off"] += last != b"[DONE]"
        for event in events:
            _tally(orjson.loads(event), seen)
    elif response.ok:
        _tally(orjson.loads(data), seen)


def _tally(message: dict[str, Any], seen: Counter[str]) -> None:
    seen["cut off"] += "error" in message
    for choice in message.get("choices", ()):
        if routing := choice.get("routing"):
            seen["answered choices"] += 1
            seen["budgets met"] += routing["budget_met"] is True
            seen["budgets missed"] += routing["budget_met"] is False
    if usage := message.get("usage"):
        seen["prompt tokens"] += usage["prompt_tokens"]
        seen["cached prompt tokens"] += usage["prompt_tokens_details"]["cached_tokens"]
        seen["generated tokens"] += usage["completion_tokens"]
