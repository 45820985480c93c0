"""Puts a workload on a server. These are coroutines, so that several loads can run side by side."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

import orjson

from tierserve.bench.client import Target, error_message, send
from tierserve.bench.connections import HttpResponse
from tierserve.bench.idle import IdleLatency, probe_sizes
from tierserve.bench.result import Result
from tierserve.bench.workload import Call
from tierserve.errors import TierserveError

Watcher = Callable[[Result], object]


async def replay(
    target: Target, calls: Iterable[Call], watch: Watcher = lambda _: None, *, longest_gap: float = inf
) -> list[Result]:
    """Open loop: each call goes at its arrival time, however many are unanswered. Results are in the calls' order.

    Once nothing has been in flight for `longest_gap` seconds, the run's clock skips to the next arrival. That saves
    time, and changes nothing for a server that has forgotten its past traffic by then.
    """

    async def timed(call: Call, start: float) -> Result:
        result = await send(connections, target, call, start, due=start + call.arrival)
        watch(result)
        return result

    tasks = []
    in_flight: set[asyncio.Task[Result]] = set()
    async with target.connections() as connections, asyncio.TaskGroup() as group:
        start = time.monotonic()
        for call in calls:
            if in_flight and longest_gap < inf:
                await asyncio.wait(in_flight, timeout=max(start + call.arrival - time.monotonic(), 0))
            if not in_flight:
                start -= max(start + call.arrival - time.monotonic() - longest_gap, 0)
            await asyncio.sleep(start + call.arrival - time.monotonic())
            tasks.append(task := group.create_task(timed(call, start)))
            in_flight.add(task)
            task.add_done_callback(in_flight.discard)
    return [task.result() for task in tasks]


async def saturate(
    target: Target, calls: Iterable[Call], concurrency: int, watch: Watcher = lambda _: None, *, seconds: float = inf
) -> list[Result]:
    """Closed loop: each of `concurrency` clients takes the next call when its last ends. Arrival times are ignored.

    No call starts after `seconds`, so `calls` may be endless.
    """
    pending = iter(calls)
    results: list[Result] = []

    async def client() -> None:
        while time.monotonic() - start < seconds and (call := next(pending, None)):
            result = await send(connections, target, call, start)
            results.append(result)
            watch(result)

    async with target.connections() as connections, asyncio.TaskGroup() as group:
        start = time.monotonic()
        for _ in range(concurrency):
            group.create_task(client())
    return sorted(results, key=lambda result: result.sent)


async def probe_idle(target: Target, calls: Sequence[Call], repeats: int = 3, **fields: Any) -> IdleLatency:
    """Times a few sizes that span `calls`, one request at a time. `fields` go in each body, such as `tier="max"`."""
    sizes = probe_sizes(calls)
    probes = [Call(0.0, prompt, output, fields) for prompt, output in sizes] * repeats
    _warm_up, *results = await saturate(target, [probes[0], *probes], 1)
    for result in results:
        if result.status != "ok":
            raise TierserveError(f"A probe of the idle latency failed: {result.error}")
    return IdleLatency.fit(
        (*size, statistics.median(result.latency for result in results[index :: len(sizes)]))
        for index, size in enumerate(sizes)
    )


async def model_contexts(target: Target) -> dict[str, int | None]:
    """Each model's name, with its context length if the server tells it."""
    return {model["id"]: model.get("max_model_len") for model in await _listing(target, "models", "data")}


async def tier_names(target: Target) -> list[str]:
    """Lowest first, or none if the server is not tierserve."""
    return [tier["name"] for tier in await _listing(target, "tiers", "tiers")]


async def _listing(target: Target, route: str, key: str) -> list[dict[str, Any]]:
    response = HttpResponse()
    try:
        async with target.connections() as connections, asyncio.timeout(target.timeout):
            await connections.request(target.route(route), None, response)
    except OSError as error:
        cause = str(error) or type(error).__name__
        raise TierserveError(f"No answer from {target.url} ({cause}). Start the server, or check --url.") from None
    if response.status in (401, 403):
        raise TierserveError(f"{target.url} refused: {error_message(bytes(response.body))} Check --api-key.")
    try:
        return list(orjson.loads(response.body)[key]) if response.status == 200 else []
    except (ValueError, KeyError, TypeError):
        return []
