"""A ladder is one engine, and each rung in it is still its own model."""

import random

import pytest

from tests.engine.driving import Transcript, audit, ladder_engine, make_engine, move, request, run
from tests.ladders import write_siblings
from tierserve.errors import InvalidRequest
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling

PROMPT = list(range(40, 90))
SIBLINGS = ((0, "int8"), (1, "float32"), (2, "bfloat16"))
PRECISIONS = ((0, "int8"), (2, "int8"), (2, "bfloat16"))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    models = [open_model(str(folder)) for folder in write_siblings(tmp_path_factory.mktemp("siblings"))]

    def build(*rungs, **settings):
        return ladder_engine(Ladder.of([Rung(models[size], dtype, str(size)) for size, dtype in rungs]), **settings)

    return build


def routed(tier, max_tokens=30, **fields):
    return request(PROMPT, tier, max_tokens, min_tier=0, budget=Budget(total=3600), top_logprobs=0, **fields)


def written(answer):
    return [(token.id, token.score) for token in answer.tokens]


def with_moves(engine, asked, moves):
    """Runs a request alone, and moves it to `moves[n]` once it has written n tokens."""
    engine.submit([asked])
    transcript, moves = Transcript(engine), dict(moves)
    while moves:
        transcript.step()
        if len(transcript.answers[asked.id].tokens) >= min(moves):
            move(engine, asked, moves.pop(min(moves)))
            audit(engine)
    return transcript.finish([asked])[0], transcript


def own_logprobs(engine, tier, answer):
    [scored] = run(engine, [request(PROMPT + answer.ids, tier, 0, score_prompt=True)])
    return [score.logprob for score in scored.prefill.scores[-len(answer.ids) :]]


@pytest.mark.parametrize("rungs", [SIBLINGS, PRECISIONS], ids=["siblings", "precisions"])
@pytest.mark.parametrize("setting", [{}, {"pages": 40}, {"rows": 7}, {"speculate": "on"}], ids=str)
def test_a_pinned_rung_is_that_model_to_the_bit_whatever_else_runs_or_is_cached(build, rungs, setting):
    def pinned(tier, n):
        return request(PROMPT[: 20 + 10 * n], tier, 25, sampling=Sampling(seed=n), top_logprobs=2)

    engine, rng = build(*rungs, **setting), random.Random(0)
    wanted = [written(run(build(rung, prefix_cache=False), [pinned(0, n)])[0]) for rung in rungs for n in range(4)]
    for _ in range(2):  # the second time, the cache also holds what the wanderers wrote
        wanderers = [routed(2, sampling=Sampling(seed=3)) for _ in range(3)]
        requests = [pinned(tier, n) for tier in range(3) for n in range(4)]
        for each in [*wanderers, *requests]:
            engine.submit([each])
        transcript = Transcript(engine)
        while engine.busy:
            transcript.step()
            if (wanderer := rng.choice(wanderers)).id in engine.scheduler.outputs.sequences and rng.random() < 0.1:
                move(engine, wanderer, rng.randrange(3))
            audit(engine)
        assert [written(answer) for answer in transcript.finish(requests)] == wanted


@pytest.mark.parametrize("setting", [{}, {"prefix_cache": False}, {"speculate": "on"}], ids=str)
def test_each_segment_has_its_siblings_own_log_probabilities(build, setting):
    answer, _ = with_moves(build(*SIBLINGS, **setting), routed(2, 60), {5: 0, 20: 1, 40: 2})
    own = [own_logprobs(build(rung), 0, answer) for rung in SIBLINGS]
    assert {token.tier for token in answer.tokens} == {0, 1, 2}
    assert answer.logprobs == [own[token.tier][index] for index, token in enumerate(answer.tokens)]


@pytest.mark.parametrize("case", ["shell", "stairformer", "matformer", "fully_elastic"])
def test_a_supernet_moves_both_ways_with_each_tiers_own_log_probabilities(case):
    answer, _ = with_moves(make_engine(case), routed(4), {5: 0, 20: 3})
    own = {tier: own_logprobs(make_engine(case), tier, answer) for tier in (0, 3, 4)}
    assert [token.tier for token in answer.tokens] == [4] * 5 + [0] * 15 + [3] * 10
    assert answer.logprobs == [own[token.tier][index] for index, token in enumerate(answer.tokens)]


def test_a_move_with_a_token_still_on_the_device_loses_nothing(build):
    floats = [(size, "float32") for size in range(3)]
    engine = build(*floats, backend="torch")
    engine.overlap = True
    answer, _ = with_moves(engine, routed(2), {5: 0, 14: 1, 20: 2})
    own = [own_logprobs(build(rung), 0, answer) for rung in floats]
    assert answer.logprobs == pytest.approx([own[token.tier][n] for n, token in enumerate(answer.tokens)], abs=1e-3)


def test_a_move_between_precisions_recomputes_nothing_and_caches_nothing_mixed(build):
    engine = build(*PRECISIONS[1:], rows=16)
    answer, transcript = with_moves(engine, routed(1, 60), {5: 0, 30: 1})
    assert sum(report.steps for report in transcript.reports) == 3 + 60  # the prompt takes four chunks
    assert answer.logprobs == pytest.approx(own_logprobs(build(PRECISIONS[2]), 0, answer), abs=0.5)
    again = run(engine, [request(PROMPT + answer.ids, tier, 1) for tier in (0, 1)])
    assert [each.prefill.cached_tokens for each in again] == [0, 48]


def test_memory_goes_to_whichever_rung_needs_it(build):
    engine = build(*SIBLINGS, pages=24)
    for tier in (2, 0, 1, 2):
        length = min(engine.kv_tokens[tier], 512)
        [answer] = run(engine, [request([40 + tier] * (length - 8), tier, 8)])
        assert answer.ending.reason == "length"


@pytest.mark.parametrize("rungs", [SIBLINGS, PRECISIONS[1:]], ids=["siblings", "precisions"])
@pytest.mark.parametrize("temperature", [0, 3])
def test_a_lower_rungs_drafts_change_no_token(build, rungs, temperature):
    def asked():
        return request(PROMPT, len(rungs) - 1, 80, sampling=Sampling(temperature), top_logprobs=1)

    engine = build(*rungs, speculate="on")
    engine.submit([drafted := asked()])
    transcript = Transcript(engine)
    assert written(transcript.finish([drafted])[0]) == written(run(build(*rungs), [asked()])[0])
    drafts = [draft for report in transcript.reports for draft in report.drafts]
    assert sum(count for _, count, _ in drafts) > 10
    assert rungs is SIBLINGS or sum(accepted for _, _, accepted in drafts) > 10


def test_a_lone_model_drafts_from_its_own_text(build):
    def asked():
        return request(PROMPT, 0, 60, sampling=Sampling(0, logit_bias={7: 100}))

    engine = build(SIBLINGS[2], speculate="on")
    engine.submit([looping := asked()])
    transcript = Transcript(engine)
    assert transcript.finish([looping])[0].ids == [7] * 60
    assert sum(report.steps for report in transcript.reports) < 20


def test_an_id_that_only_larger_rungs_have_harms_no_smaller_one(build):
    sampling = Sampling(repetition_penalty=1.1, logit_bias={270: 1})
    asked = request([270, 41], 0, 4, sampling=sampling, min_tokens=2, stop_ids=frozenset([271]), score_prompt=True)
    assert run(build(*SIBLINGS), [asked])[0].ending.reason == "length"


def test_lower_rungs_cannot_be_read_from_a_higher_ones_pass(build):
    engine = build(*PRECISIONS)
    with pytest.raises(InvalidRequest, match="tier_logprobs"):
        engine.submit([request(PROMPT, 2, tier_logprobs=True)])
    assert len(run(engine, [request(PROMPT, 0, 2, tier_logprobs=True)])[0].tokens[0].score.by_tier) == 1


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("int8", "float32"), ("float32", "int8")], ids=str)
def test_calibration_leaves_nothing_behind_that_another_rung_could_misread(build, dtypes):
    rungs = [(1, dtypes[0]), (2, dtypes[1])]
    engine = build(*rungs, calibrate=True)
    for tier, rung in enumerate(rungs):
        [got], [wanted] = (
            run(each, [request(PROMPT[:3], t, top_logprobs=0)]) for each, t in ((engine, tier), (build(rung), 0))
        )
        assert written(got) == written(wanted)
