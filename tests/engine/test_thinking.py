"""Calls and thinking in the real engine, on a tiny model whose own tokens are noise."""

import json
from dataclasses import replace
from functools import cache

import pytest

from tests.backends.contract import GOLDEN
from tests.engine.driving import Transcript, ladder_engine, move, request, run
from tests.ladders import write_siblings
from tests.text.families import END, FAMILIES, speaker
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.messages import Sampling
from tierserve.text.grammars import AnswerFormat
from tierserve.text.reasoning import OUT_OF_TIME_NOTE
from tierserve.text.reply import ReplyOptions
from tierserve.text.tools.calls import Tool, ToolChoice


def with_definition(item):
    return {"properties": {"x": {"$ref": "#/$defs/Item"}}, "required": ["x"], "$defs": {"Item": item}}


SCHEMAS = {"say": with_definition({"type": "string", "maxLength": 5}), "pick": with_definition({"enum": [1, None]})}
TOOLS = [Tool(name, "", schema) for name, schema in SCHEMAS.items()]
YES_OR_NO = AnswerFormat("choice", ["yes", "no"])


@pytest.fixture(scope="module")
def engine_for(tmp_path_factory):
    folders = write_siblings(tmp_path_factory.mktemp("siblings"))[:2]

    @cache
    def ladder(family):
        models = [replace(open_model(str(folder)), vocabulary=speaker(family).vocabulary) for folder in folders]
        return Ladder.of([Rung(model, "float32", str(index)) for index, model in enumerate(models)])

    return lambda family, **settings: ladder_engine(ladder(family), **settings)


def ask(family, options, prompt="a: ", max_tokens=200, seed=0, bias=None, **fields):
    """A request, and the function that reads its answer."""
    model = speaker(family)
    reply = model.replies.reply(options, model.ids(prompt))
    sampling = Sampling(seed=seed, grammar=reply.grammar, logit_bias=bias or {})
    fields = {"sampling": sampling, "thinking": reply.thinking, "stop_ids": frozenset([END])} | fields
    asked = request(model.ids(prompt), 1, max_tokens, **fields)
    return asked, lambda written: model.read(reply, asked, written.tokens, written.ending.reason)


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_calls_fit_their_schemas_through_a_change_of_tier(engine_for, family):
    engine = engine_for(family)
    choices = [ToolChoice("required"), ToolChoice("required", parallel=False), ToolChoice(name="pick")] * 2
    fields = {"min_tier": 0, "budget": Budget(3600), "max_tokens": 480, "bias": {END: 2, ord("]"): 2}}
    asked = [
        ask(family, ReplyOptions(tools=TOOLS, choice=choice, thinking_tokens=20), seed=n, unlimited=n < 3, **fields)
        for n, choice in enumerate(choices)
    ]
    engine.submit(requests := [each for each, _ in asked])
    transcript = Transcript(engine)
    for _ in range(6):
        transcript.step()
    for each in requests:
        move(engine, each, 0)
    for choice, (_, read), written in zip(choices, asked, transcript.finish(requests), strict=True):
        answer = read(written)
        assert (answer.finish_reason, answer.text, len(answer.segments)) == ("tool_calls", "", 2)
        assert len(answer.calls) == 1 or choice == choices[0]
        for call in answer.calls:
            assert choice.name in (None, call.name)
            ((key, value),) = json.loads(call.arguments).items()
            assert key == "x"
            assert value in (1, None) if call.name == "pick" else isinstance(value, str) and len(value) <= 5


@pytest.mark.parametrize("family", ["qwen", "hermes in text", "mistral args"])
def test_a_grammar_lets_the_model_think_first_or_not(engine_for, family):
    model = speaker(family)
    opening = model.replies.reply(ReplyOptions(), [0]).thinking.opening_ids[0]
    for bias, thinks in [(100, True), (-100, False)]:
        asked, read = ask(family, ReplyOptions(format=YES_OR_NO), max_tokens=60, bias={opening: bias})
        answer = read(run(engine_for(family), [asked])[0])
        assert answer.text in ("yes", "no")
        assert (answer.reasoning_tokens, answer.thinking_cut) == ((30, "length") if thinks else (0, None))


@pytest.mark.parametrize(
    ("options", "max_tokens", "said"),
    [
        (ReplyOptions(), 200, True),
        (ReplyOptions(), 60, False),
        (ReplyOptions(thinking_tokens=40), 200, False),
        (ReplyOptions(format=YES_OR_NO), 200, False),
    ],
)
def test_thinking_that_a_deadline_closes_says_so_if_there_is_room(engine_for, options, max_tokens, said):
    asked, read = ask("qwen", options, "a: <think>", max_tokens, budget=Budget(1e-6))
    answer = read(run(engine_for("qwen"), [asked])[0])
    assert (answer.thinking_cut, answer.reasoning) == ("deadline", OUT_OF_TIME_NOTE.strip() * said)
    assert answer.text


def test_a_grammar_starts_where_the_model_stops_thinking(engine_for):
    model = speaker("qwen")
    bias = {model.ids("</think>")[0]: 3, END: 100}
    asked, read = ask("qwen", ReplyOptions(format=YES_OR_NO), "a: <think>", bias=bias)
    answer = read(run(engine_for("qwen"), [asked])[0])
    assert answer.reasoning
    assert answer.thinking_cut is None
    assert model.codec.decode(answer.ids[answer.reasoning_tokens - 1 : -1]) in ("</think>\n\nyes", "</think>\n\nno")


@pytest.mark.parametrize(
    ("settings", "overlap"),
    [({"speculate": "on"}, False), ({"pages": 24}, False), ({}, True), ({"speculate": "on", "pages": 24}, True)],
    ids=str,
)
def test_a_cap_is_exact_however_the_request_is_scheduled(settings, overlap):
    model = speaker("hermes in text")  # its markers are bytes, which the golden supernet has
    ladder = Ladder.of([Rung(replace(open_model(str(GOLDEN / "shell")), vocabulary=model.vocabulary), "float32")])
    caps, answers = [0, 12, 25, 31, 40], []
    for engine in ladder_engine(ladder, "torch"), ladder_engine(ladder, "torch", **settings):
        engine.overlap = overlap and bool(answers)
        asked = [
            ask("hermes in text", ReplyOptions(thinking_tokens=cap), "a: <think>", 50, cap, stop_ids=frozenset())
            for cap in caps
        ]
        written = run(engine, [each for each, _ in asked])
        answers.append([read(each) for (_, read), each in zip(asked, written, strict=True)])
    assert [answer.ids for answer in answers[0]] == [answer.ids for answer in answers[1]]
    assert [answer.reasoning_tokens for answer in answers[1]] == [len("\n</think>"), *caps[1:]]
    assert {answer.thinking_cut for answer in answers[1]} == {"length"}
