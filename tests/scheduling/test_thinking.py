"""Under a deadline, thinking ends in time for the answer. The simulated model would think for ever."""

from dataclasses import replace

import pytest

from benchmarks.budgets.simulator import MACHINES, SAMPLED_IDS
from tests.engine.driving import request
from tests.scheduling.simulating import STEADY, alone, simulator
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling, Thinking
from tierserve.scheduling.thinking import INITIAL_ANSWER_TOKENS

ENDLESS = Thinking(opening="<t>", closing="</t>", begun=True, opening_ids=[1], closing_ids=[2], gap_ids=[])


def thinker(engine, seconds, seed=0, **fields):
    top = len(engine.lineup.tiers) - 1
    defaults = {"min_tier": 0, "arrival": engine.now, "budget": Budget(seconds), "thinking": ENDLESS, "unlimited": True}
    fields = defaults | {"stop_ids": frozenset([0]), "sampling": Sampling(seed=seed)} | fields
    return request([seed + 1] * 64, top, 1900, **fields)


def serve(engine, requests, answer_tokens=INITIAL_ANSWER_TOKENS - 1):
    """For each request: its tokens of thinking, why they ended, and the share of its budget that it used."""
    tokens, results = {each.id: [] for each in requests}, {}
    for each in requests:
        engine.submit([each])
    while engine.busy:
        for token in engine.step().tokens:
            tokens[token.request].append(token)
        for each in requests:
            written = tokens[each.id]
            if each.id not in results and len(written) > answer_tokens and written[-answer_tokens - 1].cut:
                used = (engine.now - each.arrival) / each.budget.total
                results[each.id] = sum(not token.cut for token in written), written[-1].cut, used
                engine.abort(each.id)
    return [results.get(each.id) for each in requests]


@pytest.mark.parametrize(
    ("family", "machine", "config"),
    [
        ("shell", STEADY, {}),
        ("shell", MACHINES["noisy cpu"], {}),
        ("shell", replace(STEADY, agreement=0.8), {"speculate": "on"}),
        ("ladder", STEADY, {}),
        ("ladder", MACHINES["h100"], {}),
    ],
    ids=["steady", "noisy", "drafting", "ladder", "overlapped"],
)
@pytest.mark.parametrize("count", [1, 4])
def test_thinking_takes_the_time_that_the_answer_leaves(family, machine, config, count):
    engine = simulator(family, machine, **config)
    seconds = 4 * INITIAL_ANSWER_TOKENS * engine.quotes()[0].per_token
    for thought, cut, used in serve(engine, [thinker(engine, seconds, seed) for seed in range(count)]):
        assert thought > 20
        assert cut == "deadline"
        assert 0.6 < used <= 1


def test_a_shortened_request_keeps_its_claim_beside_work_with_no_budget():
    engine = simulator()
    others = [thinker(engine, float("inf"), seed, thinking=None, min_tier=4) for seed in range(1, 9)]
    engine.submit([replace(each, max_tokens=150) for each in others])
    asked = thinker(engine, alone("low", output=220) / 1000)
    engine.submit([replace(asked, max_tokens=256)])  # so that half of it is kept for the answer
    written = []
    while sum(bool(token.cut) for token in written) < 128:
        written += [token for token in engine.step().tokens if token.request == asked.id]
    assert not written[10].cut
    assert engine.now - asked.arrival <= asked.budget.total


def test_answers_that_the_deadline_cuts_off_get_more_time_from_then_on():
    engine, answers = simulator(), []
    budget = Budget(alone("low", output=500) / 1000, on_miss="truncate")
    for seed in range(3):
        engine.submit([thinker(engine, 0, seed, budget=budget)])
        answers.append(0)
        while engine.busy:
            answers[-1] += sum(bool(token.cut) for token in engine.step().tokens)
    assert INITIAL_ANSWER_TOKENS <= answers[0] < answers[-1] / 1.3


def test_a_few_short_answers_leave_a_long_one_its_time():
    engine = simulator()
    for seed in range(8):
        engine.submit([thinker(engine, 1e-3, seed, stop_ids=frozenset(SAMPLED_IDS))])
        while engine.busy:
            engine.step()
    [(_, cut, used)] = serve(engine, [thinker(engine, alone("low", output=300) / 1000)])
    assert cut == "deadline"
    assert used <= 1


def test_an_answer_is_followed_only_while_it_may_be_thinking():
    engine = simulator()
    undecided = replace(ENDLESS, begun=False)
    engine.submit([thinker(engine, 3600, 0, thinking=None), thinker(engine, 3600, 1, thinking=undecided)])
    followed = []
    for _ in range(12):
        followed.append(len(engine.scheduler._thinking.tracked))
        engine.step()
    assert (followed[0], followed[-1]) == (1, 0)
    assert not engine.scheduler.table.no_drafts.any()


def test_the_words_that_close_the_thinking_are_planned_for():
    engine, hurried = simulator(), replace(ENDLESS, out_of_time_ids=[3] * 60)
    asked = thinker(engine, alone("low", output=3 * INITIAL_ANSWER_TOKENS) / 1000, thinking=hurried)
    [(thought, _, used)] = serve(engine, [asked], 60 + INITIAL_ANSWER_TOKENS)
    assert thought > 20
    assert used <= 1


def test_a_budget_too_short_for_both_goes_to_the_answer():
    engine = simulator()
    assert serve(engine, [thinker(engine, alone("low", output=60) / 1000)])[0][:2] == (0, "deadline")


@pytest.mark.parametrize("budget", [Budget(), Budget(total=3600), Budget(first_token=1e-6, total=3600)])
def test_thinking_that_has_time_is_left_alone(budget):
    engine = simulator()
    engine.submit([replace(thinker(engine, 0, budget=budget), max_tokens=100)])
    tokens = []
    while engine.busy:
        tokens += engine.step().tokens
    assert [token.cut for token in tokens] == [None] * 100
