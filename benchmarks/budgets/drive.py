"""Replays a workload straight at an engine, with no HTTP. It needs nothing that the engine does not."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf

from benchmarks.budgets.simulator import Simulator
from tierserve.bench.result import BUDGET_FIELDS, Result, Status
from tierserve.bench.workload import Call
from tierserve.engine.engine import Engine
from tierserve.model.spec import Spec
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Refusal, Request, Sampling

STATUSES: dict[str, Status] = {"aborted": "abandoned", "shed": "rejected", "error": "failed"}
_ids = count()


@dataclass
class _Progress:
    index: int
    predicted: float
    first_token: float | None = None
    cached: int = 0
    tiers: Counter[int] = field(default_factory=Counter)


def to_request(call: Call, spec: Spec, prompt: list[int], arrival: float) -> Request:
    fields = call.fields
    total, first, pace = (fields.get(name, inf) / 1000 for name in BUDGET_FIELDS)
    budget = Budget(total, first, pace, fields.get("on_budget_miss", "best_effort"))
    highest = fields.get("tier") or fields.get("max_tier", "max")
    lowest = fields.get("min_tier", "low") if budget and "tier" not in fields else highest
    return Request(
        id=next(_ids),
        prompt=prompt,
        max_tokens=call.output,
        min_tier=spec.tier(lowest).index,
        max_tier=spec.tier(highest).index,
        arrival=arrival,
        budget=budget,
        priority=fields.get("priority", 0),
        stop_ids=frozenset(fields.get("stop_token_ids", ())),
        sampling=Sampling(temperature=0),
    )


def drive(engine: Engine | Simulator, calls: Sequence[Call]) -> list[Result]:
    """Open loop. A call's time counts from its arrival, even if a step keeps it from being submitted then."""
    clock, spec = engine if isinstance(engine, Simulator) else time, engine.model.spec
    coming = deque((index, call, call.prompt_ids()) for index, call in enumerate(calls))
    results: dict[int, Result] = {}
    live: dict[int, _Progress] = {}
    hang_ups: list[tuple[float, int]] = []
    start = clock.monotonic()
    while coming or engine.busy:
        if not engine.busy:
            clock.sleep(max(start + coming[0][1].arrival - clock.monotonic(), 0))
        now = clock.monotonic() - start
        while coming and coming[0][1].arrival <= now:
            index, call, prompt = coming.popleft()
            request = to_request(call, spec, prompt, start + call.arrival)
            verdict = engine.submit([request])
            if isinstance(verdict, Refusal):
                results[index] = Result(call=call, status="rejected", sent=call.arrival, latency=now - call.arrival)
                continue
            live[request.id] = _Progress(index, verdict[0].predicted)
            if call.abandon_after is not None:
                heapq.heappush(hang_ups, (call.arrival + call.abandon_after, request.id))
        while hang_ups and hang_ups[0][0] <= now:
            engine.abort(heapq.heappop(hang_ups)[1])
        report = engine.step()
        now = clock.monotonic() - start
        for prefill in report.prefills:
            progress = live[prefill.request]
            progress.first_token, progress.cached = now - calls[progress.index].arrival, prefill.cached_tokens
        for token in report.tokens:
            live[token.request].tiers[token.tier] += 1
        for ending in report.endings:
            progress = live.pop(ending.request)
            call = calls[progress.index]
            results[progress.index] = Result(
                call=call,
                status=STATUSES.get(ending.reason, "ok"),
                sent=call.arrival,
                latency=now - call.arrival,
                first_token=progress.first_token,
                tokens=progress.tiers.total(),
                tier_tokens={spec.tiers[tier].name: tokens for tier, tokens in progress.tiers.items()},
                prompt_tokens=call.prompt_length,
                cached_tokens=progress.cached,
                predicted_ms=1000 * progress.predicted,
            )
    return [results[index] for index in range(len(calls))]
