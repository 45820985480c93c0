"""The traffic of the trials. Every draw is seeded, so that each series gets the same arrivals and lengths."""

import random
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.budgets.replayer import budget
from tierserve.bench.idle import IdleLatency
from tierserve.bench.workload import PLAIN_IDS, Call, merge, poisson, with_budgets

RAMP = 600  # Azure's conversation trace starts slowly; past these rows its rate and lengths are near its means
BUDGET_MULTIPLE = 2
BURSTS = 3


def like_the_trace(count: int, prompt_divisor: float = 8, output_divisor: float = 4) -> list[Call]:
    """Poisson arrivals, with log-normal lengths that have the trace's medians and 90th percentiles."""
    rng = random.Random(0)
    return [
        replace(
            call,
            prompt=round(min(rng.lognormvariate(6.93, 0.77), 4160) / prompt_divisor) + 1,
            output=round(min(rng.lognormvariate(4.86, 0.93), 1000) / output_divisor) + 1,
        )
        for call in poisson(count, 1.0, 1, 1)
    ]


def at_random_times(calls: Sequence[Call], rate: float) -> list[Call]:
    times = poisson(len(calls), rate, 1, 1)
    return [replace(call, arrival=time.arrival) for call, time in zip(calls, times, strict=True)]


def burst(calls: Sequence[Call], size: int, start: float, seed: int) -> list[Call]:
    """`size` copies of `calls`, within half of their mean budget."""
    rng, seconds = random.Random(seed), sum(map(budget, calls)) / len(calls) / 2
    return [replace(rng.choice(calls), arrival=start + rng.uniform(0, seconds)) for _ in range(size)]


def bursty(calls: Sequence[Call], size: int) -> list[Call]:
    gap = calls[-1].arrival / (BURSTS + 1)
    return merge(calls, *(burst(calls, size, gap * (index + 1), index) for index in range(BURSTS)))


def through_a_burst(calls: Sequence[Call], idle: IdleLatency, size: int) -> list[Call]:
    """Long answers, each with its own slack, that are under way before one burst and go on after it."""
    prompt = round(sum(call.prompt_length for call in calls) / len(calls))
    output = round(12 * sum(call.output for call in calls) / len(calls))
    long = [with_budgets([Call(0, prompt, output)], idle, multiple)[0] for multiple in (1.25, 1.5, BUDGET_MULTIPLE)]
    return merge(long, burst(calls, size, idle(prompt, output) / 4, 0))


def pausing(idle: IdleLatency, count: int, prompt: int = 40, output: int = 3, pause: float = 1.2) -> list[Call]:
    """One client, which waits about `pause` after each answer."""
    period = idle(prompt, output) + pause
    return with_budgets([Call(index * period, prompt, output) for index in range(count)], idle, 2.5)


def beside_background(calls: Sequence[Call], rate: float) -> list[Call]:
    """Adds background requests of the same sizes, `rate` a second. They are given up at the last arrival."""
    end = calls[-1].arrival
    times = [index / rate for index in range(int(end * rate))]
    sizes = random.Random(0).choices(calls, k=len(times))
    filler = [Call(t, c.prompt, c.output, {"priority": 1}, end - t) for t, c in zip(times, sizes, strict=True)]
    return merge(calls, filler)


def autocomplete(clients: int, pause: float, count: int) -> list[Call]:
    """Each client's prompt grows by a few tokens a request. Half of the requests are dropped early."""
    rng, calls = random.Random(0), []
    for _ in range(clients):
        # The opening is not seeded, or a series would find the prompts of the last one in the prefix cache.
        text, now = random.choices(PLAIN_IDS, k=48), rng.uniform(0, pause)
        for _ in range(max(count // clients, 1)):
            text = text + rng.choices(PLAIN_IDS, k=rng.randint(1, 4))
            abandon = rng.uniform(0.02, 0.15) if rng.random() < 0.5 else None
            calls.append(Call(now, text, 8, {"latency_budget_ms": 300}, abandon))
            now += pause * rng.uniform(0.5, 1.5)
    return merge(calls)
