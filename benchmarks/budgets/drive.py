"""Replays a workload at the simulator."""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from math import ceil, inf

from benchmarks.budgets.simulator import Simulator
from tierserve.bench.result import BUDGET_FIELDS, Result, Status
from tierserve.bench.workload import Call
from tierserve.model.lineup import Lineup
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
    tiers: list[int] = field(default_factory=list)  # of each token


def to_request(call: Call, lineup: Lineup, prompt: list[int], arrival: float) -> Request:
    fields = call.fields
    total, first, pace = (fields.get(name, inf) / 1000 for name in BUDGET_FIELDS)
    budget = Budget(total, first, pace, fields.get("on_budget_miss", "best_effort"))
    highest = fields.get("tier") or fields.get("max_tier", "max")
    lowest = fields.get("min_tier", "low") if budget and "tier" not in fields else highest
    return Request(
        id=next(_ids),
        prompt=prompt,
        max_tokens=call.output,
        min_tier=lineup.tier(lowest).index,
        max_tier=lineup.tier(highest).index,
        arrival=arrival,
        budget=budget,
        priority=fields.get("priority", 0),
        stop_ids=frozenset(fields.get("stop_token_ids", ())),
        unlimited=fields.get("max_tokens", 0) is None,
        sampling=Sampling(temperature=0, seed=round(arrival * 1e6)),
    )


def drive(engine: Simulator, calls: Sequence[Call]) -> list[Result]:
    """Open loop. A call's time counts from its arrival, even if a step keeps it from being submitted then."""
    lineup = engine.lineup
    coming = deque((index, call, call.prompt_ids()) for index, call in enumerate(calls))
    results: dict[int, Result] = {}
    live: dict[int, _Progress] = {}
    hang_ups: list[tuple[float, int]] = []
    start = engine.now
    while coming or engine.busy:
        if not engine.busy:
            engine.sleep(max(start + coming[0][1].arrival - engine.now, 0))
        now = engine.now - start
        while coming and coming[0][1].arrival <= now:
            index, call, prompt = coming.popleft()
            request = to_request(call, lineup, prompt, start + call.arrival)
            verdict = engine.submit([request])
            if isinstance(verdict, Refusal):
                waited, needed = now - call.arrival, ceil(1000 * verdict.needed) if verdict.cause == "budget" else None
                results[index] = Result(
                    call=call, status="rejected", sent=call.arrival, latency=waited, needed_ms=needed
                )
                continue
            live[request.id] = _Progress(index, verdict[0].predicted)
            if call.abandon_after is not None:
                heapq.heappush(hang_ups, (call.arrival + call.abandon_after, request.id))
        while hang_ups and hang_ups[0][0] <= now:
            engine.abort(heapq.heappop(hang_ups)[1])
        report = engine.step()
        now = engine.now - start
        for prefill in report.prefills:
            progress = live[prefill.request]
            progress.first_token, progress.cached = now - calls[progress.index].arrival, prefill.cached_tokens
        for token in report.tokens:
            live[token.request].tiers.append(token.tier)
        for ending in report.endings:
            progress = live.pop(ending.request)
            call = calls[progress.index]
            results[progress.index] = Result(
                call=call,
                status=STATUSES.get(ending.reason, "ok"),
                sent=call.arrival,
                latency=now - call.arrival,
                first_token=progress.first_token,
                tokens=len(progress.tiers),
                tier_tokens={lineup.tiers[tier].name: tokens for tier, tokens in Counter(progress.tiers).items()},
                tier_changes=sum(old != new for old, new in pairwise(progress.tiers)),
                prompt_tokens=call.prompt_length,
                cached_tokens=progress.cached,
                predicted_ms=1000 * progress.predicted,
            )
    return [results[index] for index in range(len(calls))]
