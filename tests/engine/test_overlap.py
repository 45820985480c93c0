"""On a device that runs ahead, grammars, penalties and drafts cost the other requests no wait for the host."""

import pytest

from tests.engine.driving import make_engine, request, run
from tierserve.scheduling.messages import Sampling

LOOPING = [5, 6, 7, 8] * 6


def served(requests, overlap, **settings):
    """The answers, and for each step whether the device had to wait for the host before it."""
    engine, stalls = make_engine("shell_uneven", **settings), []
    engine.overlap, observe = overlap, engine.costs.observe
    engine.costs.observe = lambda work, *times: (stalls.append(work.stalled), observe(work, *times))
    return [answer.ids for answer in run(engine, requests)], stalls


@pytest.mark.parametrize(
    "sampling",
    [Sampling(seed=1, grammar="start: /[a-f]{3}( [0-9]{3}){20}/"), Sampling(seed=1, repetition_penalty=2.0)],
    ids=["grammar", "penalty"],
)
def test_a_request_that_needs_each_token_stalls_no_step(sampling):
    def requests():
        return [request([1, 2, 3], 2, 20), request([4, 5], 1, 12, sampling=sampling)]

    answers, stalls = served(requests(), overlap=True)
    assert answers == served(requests(), overlap=False)[0]
    assert list(map(len, answers)) == [20, 12]
    assert not any(stalls[1:])


def test_there_is_no_drafting_beside_a_request_that_can_have_no_drafts(monkeypatch):
    monkeypatch.setattr("tierserve.scheduling.drafting.WORTHWHILE_GAIN", 0.0)
    assert any(served([request(LOOPING, 2, 20)], overlap=True, speculate="auto")[1][1:])
    penalised = request([1, 2, 3], 0, 30, sampling=Sampling(presence_penalty=1.0))
    assert not any(served([request(LOOPING, 2, 20), penalised], overlap=True, speculate="auto")[1][1:])
