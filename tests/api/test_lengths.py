"""What the engine is told about the lengths of answers, from which it learns a likely one."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks.stand_in import StandIn, launch
from tests.api.calls import CONTEXT, HELLO
from tests.serving import SHELL
from tierserve.api.dispatch import Exchange
from tierserve.api.openai.chat import ChatRequest
from tierserve.api.openai.completions import CompletionRequest
from tierserve.api.service import Service, Settings
from tierserve.engine.protocol import Abort, Update
from tierserve.scheduling.messages import Report, Token


@pytest.fixture(scope="module")
def stand_in():
    return launch(StandIn, [str(SHELL)], 0)


def request_of(description, kind, **body):
    processor = Service(Settings()).load(description, print).processor
    return processor.process(kind.read(body).request(), 0).answers[0].request


def test_only_a_chat_with_no_limit_is_unlimited(stand_in):
    _, description = stand_in
    assert request_of(description, ChatRequest, messages=HELLO).unlimited
    assert not request_of(description, ChatRequest, messages=HELLO, max_tokens=5).unlimited
    assert not request_of(description, ChatRequest, messages=HELLO, max_completion_tokens=5).unlimited
    assert not request_of(description, CompletionRequest, prompt="a").unlimited


def test_the_room_that_is_left_fits_every_tier_that_may_serve(stand_in):
    description = replace(stand_in[1], kv_tokens=(64, *[CONTEXT] * 4))
    for bounds, room in [({}, 64), ({"min_tier": "medium"}, CONTEXT)]:
        request = request_of(description, ChatRequest, messages=HELLO, latency_budget_ms=100, **bounds)
        assert len(request.prompt) + request.max_tokens == room


def test_a_stop_string_ends_an_answer_and_a_disconnect_does_not(stand_in):
    engine, description = stand_in
    sent = []

    async def converse():
        loaded = Service(Settings()).load(description, sent.append)
        generation = loaded.processor.process(CompletionRequest.read({"n": 2, "stop": "!"}).request(), 0)
        loaded.dispatcher.submit(exchange := Exchange(generation, "id", {}, streamed=False))
        loaded.dispatcher.receive(Update(engine.load(), report=Report(tokens=[Token(0, ord("!"), 0, False, None)])))
        loaded.dispatcher.cancel(exchange)

    asyncio.run(converse())
    assert sent[1:] == [Abort(0, answered=True), Abort(1, answered=False)]
