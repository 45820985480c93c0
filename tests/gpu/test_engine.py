"""The whole engine over the Triton kernels. The interpreter gets fewer requests and shorter answers."""

import pytest

from tests.backends.contract import CASES
from tests.engine.driving import Transcript, expected, make_engine, move, request, run
from tests.gpu.devices import DEVICE, on_gpu
from tierserve.backends.triton import startup
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling

PROMPT = list(range(40, 90))


@pytest.fixture(autouse=True)
def _no_check_in_the_interpreter(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(startup, "_trial", lambda *_: ([], []))


def triton_engine(case="shell", **settings):
    engine = make_engine(case, "triton", device=DEVICE, **settings)
    assert engine.backends.rungs[0].name == "triton"
    engine.overlap = True
    return engine


def crowd():
    count, length = (10, 20) if DEVICE == "cuda" else (2, 3)
    return [
        request(PROMPT[: 17 + 5 * n], n % 3, length + n, sampling=Sampling(seed=n, top_p=0.9), top_logprobs=2)
        for n in range(count)
    ]


@pytest.mark.parametrize("case", CASES)
def test_tiers_in_one_batch_write_the_authors_greedy_text(case):
    texts = [(tier["index"], greedy) for tier in expected(case)["tiers"] for greedy in tier["greedy"]]
    texts, length = (texts, 24) if DEVICE == "cuda" else ([texts[0], texts[-1]], 2)
    answers = run(triton_engine(case), [request(greedy["prompt_ids"], tier, length) for tier, greedy in texts])
    assert [answer.ids for answer in answers] == [greedy["ids"][:length] for _, greedy in texts]


@pytest.mark.parametrize("settings", [{"speculate": "on"}, *on_gpu({}, {"pages": 40}, {"rows": 7})], ids=str)
def test_seeded_text_survives_drafting_preemption_and_chunking(settings):
    got = run(triton_engine("shell_uneven", **settings), crowd())
    for answer, wanted in zip(got, run(make_engine("shell_uneven", "torch"), crowd()), strict=True):
        assert answer.ids == wanted.ids
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


def torch_ids(prompt, tier, length):
    return run(make_engine("shell_uneven", "torch"), [request(prompt, tier, length)])[0].ids


def test_a_prefix_cached_at_max_serves_low():
    engine = triton_engine("shell_uneven")
    run(engine, [request(PROMPT[:18], 2, 1)])
    [answer] = run(engine, [request(PROMPT[:18], 0, 2)])
    assert answer.prefill.cached_tokens == 16
    assert answer.ids == torch_ids(PROMPT[:18], 0, 2)


def test_after_moving_down_the_text_is_the_lower_tiers():
    engine, moved = triton_engine("shell_uneven"), request(PROMPT[:4], 2, 5, min_tier=0, budget=Budget(total=3600))
    engine.submit([moved])
    transcript = Transcript(engine)
    for _ in range(2):
        transcript.step()
    move(engine, moved, 0)
    [answer] = transcript.finish([moved])
    assert [token.tier for token in answer.tokens] == [2, 2, 0, 0, 0]
    assert answer.ids[2:] == torch_ids(PROMPT[:4] + answer.ids[:2], 0, 3)
