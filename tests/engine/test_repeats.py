"""A step that is repeated with no new plan gives what planned steps would."""

import random

import pytest

from tests.engine.driving import Transcript, audit, make_engine, request
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling


def transcript_of(engine, requests, interrupted):
    engine.costs.seconds = lambda work: 1e-4  # so that no count of repeats depends on this machine's speed
    engine.submit(requests)
    transcript = Transcript(engine, interrupted)
    while engine.busy:
        transcript.step()
        audit(engine)
    return transcript


def crowd(seed):
    rng = random.Random(seed)
    return [
        request(
            rng.choices(range(200), k=rng.randint(1, 40)),
            rng.randrange(5),
            rng.randint(1, 60),
            sampling=Sampling(seed=n, temperature=rng.choice([0, 1, 3])),
            stop_ids=frozenset(rng.sample(range(256), rng.choice([0, 20]))),
        )
        for n in range(1 + seed % 3)
    ]


@pytest.mark.parametrize(("backend", "overlap"), [("native", False), ("native", True), ("torch", True)])
@pytest.mark.parametrize("speculate", ["off", "auto"])
def test_texts_endings_and_cached_prefixes_are_those_of_planned_steps(backend, overlap, speculate):
    def outcomes(interrupted):
        engine, found, plans = make_engine(backend=backend, speculate=speculate), [], 0
        engine.overlap = overlap and bool(interrupted)
        for seed in range(9):
            first = transcript_of(engine, requests := crowd(seed), interrupted)
            found += [(first.answers[each.id].ids, first.answers[each.id].ending.reason) for each in requests]
            again = request(requests[0].prompt + first.answers[requests[0].id].ids, requests[0].max_tier, 3)
            answer = transcript_of(engine, [again], interrupted).answers[again.id]
            found.append((answer.ids, answer.prefill.cached_tokens))
            plans += len(first.reports)
        return found, plans

    (planned, all_plans), (repeated, fewer_plans) = outcomes(None), outcomes(lambda: False)
    assert repeated == planned
    assert fewer_plans < all_plans or speculate == "auto"


@pytest.mark.parametrize(
    ("fields", "interrupted"),
    [
        ({}, True),
        ({"budget": Budget(total=3600)}, False),
        ({"top_logprobs": 1}, False),
        ({"sampling": Sampling(presence_penalty=1.0)}, False),
    ],
)
def test_a_waiting_command_a_budget_scores_or_penalties_get_a_plan_for_every_step(fields, interrupted):
    transcript = transcript_of(make_engine(), [request([1, 2, 3], 0, **fields)], lambda: interrupted)
    assert {report.steps for report in transcript.reports} == {1}


def test_a_slow_step_is_not_repeated():
    engine = make_engine()
    engine.costs.seconds = lambda work: 0.03
    engine.submit([asked := request([1, 2, 3], 0)])
    (transcript := Transcript(engine, lambda: False)).finish([asked])
    assert {report.steps for report in transcript.reports} == {1}
