"""The time in which an engine has nothing to do must never be taken for the time of a step."""

import time

import pytest

from tests.engine.driving import make_engine, request
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Refusal

PROMPT = range(40, 80)


def drain(engine):
    while engine.busy:
        engine.step()


def an_end(engine):
    engine.submit([request(PROMPT, 4, 3)])
    drain(engine)


def an_abort(engine):
    an_unreported_abort(engine)
    drain(engine)


def an_unreported_abort(engine):
    """As when the reader of `LLM.stream` stops early: no step follows until the next request."""
    engine.submit([asked := request(PROMPT, 4, 50)])
    engine.step()
    engine.step()
    engine.abort(asked.id)


def a_refusal(engine):
    an_end(engine)
    assert isinstance(engine.submit([request(PROMPT, 4, budget=Budget(total=1e-6, on_miss="reject"))]), Refusal)
    engine.step()


def a_truncation(engine):
    engine.submit([request(PROMPT, 4, 200, budget=Budget(total=0.02, on_miss="truncate"))])
    drain(engine)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pause", [0.002, 1.4, 3600])
@pytest.mark.parametrize("before", [an_end, an_abort, an_unreported_abort, a_refusal, a_truncation])
def test_no_step_is_charged_for_a_pause(monkeypatch, before, pause, overlap):
    clock, skipped, steps = time.monotonic, [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])
    monkeypatch.setattr("tierserve.scheduling.scheduler.PROBE_STEPS", 2**30)  # such a step is not timed
    engine = make_engine(backend="torch" if overlap else "native", clock=time.monotonic)
    engine.overlap = overlap
    before(engine)
    skipped[0] += pause
    monkeypatch.setattr(engine.costs, "observe", lambda work, seconds, now: steps.append(seconds))
    resumed = time.monotonic()
    an_end(engine)
    assert len(steps) >= 3
    assert sum(steps) <= time.monotonic() - resumed
