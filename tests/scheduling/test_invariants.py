"""What must hold under any traffic, on any model and any machine."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.budgets.drive import to_request
from benchmarks.budgets.simulator import MACHINES
from tests.engine.driving import audit
from tests.scheduling.simulating import simulator
from tierserve.bench.workload import Call
from tierserve.scheduling.messages import Refusal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def random_call(rng, tiers):
    lowest, highest = sorted(rng.choices(range(len(tiers)), k=2))
    fields = {"min_tier": tiers[lowest].name, "max_tier": tiers[highest].name}
    fields["priority"] = rng.choice([-(10**30), -1, 0, 0, 0, 0, 1, 2])
    for name, scale in {"latency_budget_ms": 2000, "ttft_budget_ms": 500, "tpot_budget_ms": 40}.items():
        if rng.random() < 0.4:
            fields[name] = scale * rng.choice([1e-7, 0.3, 1, 3, 1e4])
    fields["on_budget_miss"] = rng.choice(["best_effort", "reject", "truncate"])
    fields["stop_token_ids"] = range(32, 32 + rng.choice([0, 1, 20]))
    fields |= rng.choice([{}, {"max_tokens": None}])
    return Call(0, [rng.choice([50, 51])] * rng.randint(1, 120), rng.choice([0, 1, 2, 10, 40]), fields)


@pytest.mark.parametrize("seed", range(32))
def test_every_request_ends_once_within_its_tiers_and_every_frame_is_accounted_for(seed):
    rng = random.Random(seed)
    machine = replace(rng.choice(list(MACHINES.values())), agreement=0.7, overlaps=rng.random() < 0.5)
    engine = simulator(
        ["shell", "matformer", "ladder", "precisions"][seed % 4],
        machine,
        frames=rng.choice([80, 200, 1000]),
        max_running=rng.choice([1, 4, 256]),
        max_queue=rng.choice([2, 100]),
        speculate=rng.choice(["on", "auto", "off"]),
        prefix_cache=rng.random() < 0.8,
    )
    admitted, endings, tiers, unsent = {}, Counter(), defaultdict(list), 60
    for _ in range(20_000):
        for _ in range(min(unsent, rng.choice([0] * 12 + [1, 1, 40]))):
            call, unsent = random_call(rng, engine.lineup.tiers), unsent - 1
            group = [
                to_request(call, engine.lineup, call.prompt_ids(), engine.now) for _ in range(rng.choice([1, 1, 3]))
            ]
            if not isinstance(engine.submit(group), Refusal):
                admitted |= {request.id: request for request in group}
        if admitted and rng.random() < 0.05:
            engine.abort(rng.choice(list(admitted)))
        if rng.random() < 0.05:
            assert all(0 < quote.first_token < 1e4 and 0 < quote.per_token < 1e3 for quote in engine.quotes())
        report = engine.step()
        for token in report.tokens:
            assert not endings[token.request]
            tiers[token.request].append(token.tier)
        for ending in report.endings:
            endings[ending.request] += 1
            assert ending.reason != "length" or len(tiers[ending.request]) == admitted[ending.request].max_tokens
        audit(engine)
        if not (unsent or engine.busy):
            break
    assert endings == dict.fromkeys(admitted, 1)
    assert not engine.scheduler.table.length.any()
    for request in admitted.values():
        used = tiers[request.id]
        assert all(request.min_tier <= tier <= request.max_tier for tier in used)
        assert sum(old != new for old, new in pairwise(used)) <= 4
