"""What a request gets back must not depend on how the engine came to compute it."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.backends.contract import CASES, GOLDEN
from tests.engine.driving import Transcript, expected, make_engine, move, request, run
from tierserve.errors import InvalidRequest
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling

PROMPT = list(range(40, 90))
LOOSE = Budget(total=3600)


def crowd(**fields):
    """Seeded requests over all tiers, some of them sharing a prefix."""
    return [
        request(
            PROMPT[: 5 + 9 * (n % 6)], n % 5, 20 + n, sampling=Sampling(seed=n, top_p=0.9), top_logprobs=2, **fields
        )
        for n in range(10)
    ]


def written(answers):
    return [[(token.id, token.score) for token in answer.tokens] for answer in answers]


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("case", CASES)
def test_all_tiers_at_once_write_the_authors_greedy_text(case, backend):
    cases = [(tier["index"], greedy) for tier in expected(case)["tiers"] for greedy in tier["greedy"]]
    answers = run(make_engine(case, backend), [request(greedy["prompt_ids"], tier) for tier, greedy in cases])
    assert [answer.ids for answer in answers] == [greedy["ids"] for _, greedy in cases]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"rows": 7},
        {"outputs": 3},
        {"pages": 60},
        {"max_running": 2},
        {"speculate": "on"},
        {"speculate": "on", "pages": 60},
    ],
    ids=str,
)
def test_native_output_is_bit_identical_however_it_is_scheduled(dtype, setting):
    plain = make_engine(dtype=dtype, prefix_cache=False)
    alone = [answer for each in crowd() for answer in run(plain, [each])]
    engine = make_engine(dtype=dtype, **setting)
    assert written(run(engine, crowd())) == written(alone)
    assert written(run(engine, crowd())) == written(alone)  # now from the prefix cache


@pytest.mark.parametrize("setting", [{}, {"pages": 60}, {"rows": 7}, {"speculate": "on"}], ids=str)
def test_launching_ahead_changes_no_token(setting):
    def requests():
        penalised = request(PROMPT, 2, 8, sampling=Sampling(frequency_penalty=1.0))
        return [*crowd(stop_ids=frozenset(range(0, 256, 16))), penalised]

    engine = make_engine(backend="torch", **setting)
    engine.overlap = True
    assert [a.ids for a in run(engine, requests())] == [a.ids for a in run(make_engine(backend="torch"), requests())]


def test_tiers_share_steps_and_a_low_request_holds_half_the_pages():
    usage = {}
    for tier in (0, 4):
        engine = make_engine()
        engine.submit([request(PROMPT, tier)])
        assert engine.step().mixed_steps == 0
        usage[tier] = engine.load().kv_usage
    assert usage[4] == 2 * usage[0] > 0
    engine.submit([request(PROMPT[:3], 0)])
    assert engine.step().mixed_steps == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_after_moving_down_tokens_are_the_lower_tiers_to_the_bit(dtype):
    engine = make_engine(dtype=dtype)
    moved = request(PROMPT, 4, 30, min_tier=0, budget=LOOSE, top_logprobs=0)
    engine.submit([moved])
    transcript = Transcript(engine)
    for _ in range(10):
        transcript.step()
    held = engine.load().kv_usage
    move(engine, moved, 1)
    assert engine.load().kv_usage == held * 5 / 8
    [answer] = transcript.finish([moved])
    assert sum(report.steps for report in transcript.reports) == 30  # nothing was recomputed
    assert [token.tier for token in answer.tokens] == [4] * 10 + [1] * 20
    [scored] = run(make_engine(dtype=dtype), [request(PROMPT + answer.ids, 1, 0, score_prompt=True)])
    assert answer.logprobs[10:] == [score.logprob for score in scored.prefill.scores[-20:]]


@pytest.mark.parametrize(
    ("case", "writer", "reader", "salt", "cached"),
    [
        ("shell", 4, 0, "", 48),
        ("shell", 2, 2, "", 48),
        ("shell", 0, 4, "", 0),
        ("shell", 4, 4, "another", 0),
        ("matformer", 4, 0, "", 0),
        ("matformer", 3, 3, "", 48),
    ],
)
def test_a_cached_prefix_serves_downward_only(case, writer, reader, salt, cached):
    engine = make_engine(case)
    run(engine, [request(PROMPT, writer)])
    [answer] = run(engine, [request(PROMPT, reader, cache_salt=salt)])
    assert answer.prefill.cached_tokens == cached
    assert answer.ids == run(make_engine(case), [request(PROMPT, reader)])[0].ids


def test_choices_read_their_prompt_once_and_differ():
    answers = run(make_engine(), [request(PROMPT, 4, sampling=Sampling(seed=1, choice=n)) for n in range(3)])
    assert [answer.prefill.cached_tokens for answer in answers] == [0, 48, 48]
    assert len({tuple(answer.ids) for answer in answers}) == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("setting", [{}, {"outputs": 11}, {"rows": 47}], ids=str)
def test_one_pass_scores_a_prompt_at_every_tier(max_tokens, setting):
    golden, engine = expected("shell"), make_engine(**setting)
    for _ in range(2):
        scored = request(golden["input_ids"][0], 4, max_tokens, score_prompt=True, tier_logprobs=True, top_logprobs=1)
        [answer] = run(engine, [scored])
        assert len(answer.tokens) == max_tokens
        for tier in golden["tiers"]:
            got = [score.by_tier[tier["index"]] for score in answer.prefill.scores]
            assert got == pytest.approx(tier["next_token_logprobs"], abs=5e-4)


def test_probes_measure_the_divergence_of_the_lower_tiers(monkeypatch):
    monkeypatch.setattr("tierserve.scheduling.scheduler.PROBE_STEPS", 1)
    golden = load_file(GOLDEN / "shell" / "expected.safetensors")
    engine = make_engine()
    engine.submit([request(golden["input_ids"][0].tolist(), 2, 1)])
    low, medium, high = (golden[f"logits.{name}"][0, -1].log_softmax(-1) for name in ("low", "medium", "high"))
    wanted = [
        (2, t, pytest.approx(float(high.exp() @ (high - lower)), abs=1e-3)) for t, lower in enumerate((low, medium))
    ]
    assert engine.step().divergences == wanted


def test_drafts_are_counted_and_some_are_kept():
    engine = make_engine(speculate="on")
    asked = request(PROMPT, 4, 60, sampling=Sampling(temperature=2))
    engine.submit([asked])
    transcript = Transcript(engine)
    transcript.finish([asked])
    drafts = torch.tensor([draft for report in transcript.reports for draft in report.drafts])
    assert (drafts[:, 0] == 4).all()
    assert 0 < drafts[:, 2].sum() < drafts[:, 1].sum()


def test_edits_steer_sampling_but_not_scores():
    engine = make_engine()
    [plain] = run(engine, [request(PROMPT, 4, top_logprobs=1)])
    stop = frozenset(plain.ids[:1])
    biased, unrepeated, stopped, held = run(
        engine,
        [
            request(PROMPT, 4, sampling=Sampling(temperature=0, logit_bias={7: 100}), top_logprobs=1),
            request(PROMPT, 4, sampling=Sampling(temperature=0, presence_penalty=100)),
            request(PROMPT, 4, stop_ids=stop),
            request(PROMPT, 4, stop_ids=stop, min_tokens=5),
        ],
    )
    assert biased.ids == [7] * 24
    assert biased.tokens[0].score.top == plain.tokens[0].score.top
    assert len(set(unrepeated.ids)) == 24
    assert (stopped.ids, stopped.ending.reason) == (plain.ids[:1], "stop")
    assert len(held.ids) > 5


def test_a_bad_grammar_fails_its_own_request_alone():
    bad, good = run(make_engine(), [request(PROMPT, 4, sampling=Sampling(grammar="{not one")), request(PROMPT, 4)])
    assert (bad.ending.reason, good.ending.reason) == ("error", "length")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": [272]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"max_tokens": 250}, "max_tokens"),
        ({"max_tokens": 100}, "max_tokens"),  # fits the context, but not the pool
        ({"min_tier": 5}, "min_tier"),
        ({"stop_ids": frozenset([999])}, "stop_token_ids"),
    ],
)
def test_a_bad_request_admits_none_of_its_group(change, param):
    engine = make_engine(pages=60)
    with pytest.raises(InvalidRequest) as raised:
        engine.submit([request(PROMPT, 4), replace(request(PROMPT, 4), **change)])
    assert raised.value.param == param
    assert not engine.busy


def test_calibration_orders_the_quotes_by_tier():
    per_token = [quote.per_token for quote in make_engine(calibrate=True).quotes()]
    assert per_token == sorted(per_token)
    assert 0 < per_token[0] < 1


@pytest.mark.parametrize("outputs", [5, 6, 11, 16])
@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize("score_prompt", [False, True])
def test_no_mix_of_scored_requests_asks_a_step_for_too_many_outputs(outputs, length, score_prompt):
    fields = {"tier_logprobs": True, "score_prompt": score_prompt, "top_logprobs": 0}
    requests = [request(PROMPT[n : n + length], 4 - n % 2, n % 4, **fields) for n in range(12)]
    answers = run(make_engine(outputs=outputs, speculate="on"), requests)
    assert [len(answer.tokens) for answer in answers] == [each.max_tokens for each in requests]
