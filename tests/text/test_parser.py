"""Calls and reasoning are read alike from scripted output, however it is cut."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.text.families import FAMILIES, TOOLS, Speaker, speaker
from tierserve.scheduling.budget import Budget
from tierserve.text.grammars import AnswerFormat
from tierserve.text.pieces import Arguments, CallStart, Reasoning, Text
from tierserve.text.reply import ReplyOptions
from tierserve.text.tools.calls import ToolChoice

AUTO = ReplyOptions(tools=TOOLS)
REQUIRED = replace(AUTO, choice=ToolChoice("required"))
ANYTHING = AnswerFormat("regex", ".*")
AWKWARD = r'{"city": "Tromsø 🌧 \"}]</tool_call>[TOOL_CALLS]\\", "days": [1.50, {"x": 1E3}]}'
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALLED = [("weather", '{"city": "Oslo"}')]


def joined(pieces):
    """Reasoning, text and calls."""
    calls = []
    for piece in pieces:
        if isinstance(piece, CallStart):
            assert piece.index == len(calls)
            calls.append((piece.name, ""))
        else:
            assert piece.text
        if isinstance(piece, Arguments):
            assert piece.index == len(calls) - 1
            calls[-1] = calls[-1][0], calls[-1][1] + piece.text
    return *("".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text)), calls


def parse(family, text, options=AUTO, prompt="assistant: ", unlimited=False):
    """Parses the text whole, by token, by character and cut once at each place, and sees that all agree."""
    model = speaker(family)
    reply = model.replies.reply(options, model.ids(prompt))
    answer = model.hear(text, options, prompt, unlimited=unlimited)
    read = answer.reasoning, answer.text, [call[1:] for call in answer.calls]
    assert joined(answer.pieces) == read
    for parts in [text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        parser = reply.parser(SimpleNamespace(unlimited=unlimited, budget=Budget(), stop_ids=set()))
        assert joined([piece for part in parts for piece in parser.push(part)] + parser.finish()) == read
    return read


@pytest.mark.parametrize(("options", "unlimited"), [(AUTO, False), (REQUIRED, False), (REQUIRED, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_parallel_calls_keep_their_arguments_to_the_letter(family, options, unlimited):
    text = speaker(family).two_calls(AWKWARD)
    assert parse(family, text, options, unlimited=unlimited) == ("", "", [("weather", AWKWARD), ("clock", "{}")])


@pytest.mark.parametrize("family", FAMILIES)
def test_text_around_calls_is_kept(family):
    text = f"Let me look.\n\n{speaker(family).two_calls()} Done <"
    assert parse(family, text) == ("", "Let me look. Done <", [*CALLED, ("clock", "{}")])


@pytest.mark.parametrize("options", [AUTO, REQUIRED])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_cut_anywhere_has_whole_calls_or_its_text(family, options):
    model = speaker(family)
    text = model.two_calls()
    for cut in range(1, len(text)):
        answer = model.hear(text[:cut], options, end="length")
        assert answer.finish_reason == "length"
        assert [call[1:] for call in answer.calls] == [*CALLED, ("clock", "{}")][: len(answer.calls)]
        assert text[:cut].endswith(answer.text) if answer.calls else answer.text == text[:cut]


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        "weather(city='Oslo')",
        '{"name": "weather", "arguments": {"city": Oslo}}',
        '{"name": "weather", "arguments": {"city": NaN}}',
        '{"name": "weather", "arguments": ["Oslo"]}',
        '{"name": "weather", "city": "Oslo"}',
        '{"name": "rain", "arguments": {}}',
        '{"name": ["weather"], "arguments": {}}',
        '{"name": "weather", "arguments": {"city": "Oslo\\',
    ],
)
@pytest.mark.parametrize("family", ["qwen", "smollm2"])
def test_a_call_that_does_not_parse_comes_back_as_text(family, body):
    text = f"Well. <tool_call>{body}</tool_call> "
    assert parse(family, text) == ("", text, [])


def test_arguments_nested_past_all_reason_come_back_as_text():
    text = '<tool_call>{"name": "clock", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}"
    assert speaker("qwen").hear(text, AUTO).text == text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", f"<tool_call>{OSLO}"),
        ("qwen", '<tool_call>{ "arguments":{"city":"Oslo"}, "name":"weather" }</tool_call>\n'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>'),
        ("smollm2", f"<tool_call>[\n{OSLO},\n]</tool_call>"),
        ("smollm2", f" [{OSLO}]"),
        ("gemma", f"```json\n{OSLO}\n```"),
        ("gemma", f"```tool_call\n[{OSLO}]\n```\n"),
        ("gemma", f"```\n<tool_call>[{OSLO}]</tool_call>\n```"),
        ("phi", f"<|tool_call|>{OSLO}<|/tool_call|>"),
        ("llama", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        ("mistral list", f'[TOOL_CALLS][{OSLO[:-1]}, "id": "a1b2c3d4e"}}]'),
    ],
)
def test_the_usual_liberties_are_read(family, text):
    assert parse(family, text) == ("", "", CALLED)


def test_a_raw_line_break_is_mended_and_a_bad_call_hides_no_later_one():
    text = '<tool_call>oops</tool_call>\n<tool_call>{"name": "weather", "arguments": {"city": "a\nb"}}</tool_call>'
    assert parse("qwen", text) == ("", "<tool_call>oops</tool_call>", [("weather", '{"city": "a\\nb"}')])


@pytest.mark.parametrize(
    "text", ['{"name": "weather"}', '{"name": "Ann", "parameters": {}}', "[1, 2]", " {x} \n", "```py\n[x]\n```"]
)
def test_json_that_is_no_call_stays_text(text):
    assert parse("llama", text) == ("", text, [])


def test_what_a_grammar_took_for_text_is_no_call():
    strict = ReplyOptions(tools=[replace(TOOLS[0], strict=True)])
    assert parse("qwen", OSLO, strict) == ("", OSLO, [])
    quoted = f"see <tool_call>{OSLO}</tool_call>"
    assert parse("smollm2", quoted, replace(AUTO, format=ANYTHING)) == ("", quoted, [])


def test_only_a_call_that_nothing_can_cut_streams_as_it_is_written():
    model = speaker("qwen")
    truncate = Budget(total=1, on_miss="truncate")
    counts = [
        sum(isinstance(piece, Arguments) for piece in model.hear(model.two_calls(), options, **fields).pieces)
        for options, fields in [
            (REQUIRED, {"unlimited": True}),
            (REQUIRED, {}),
            (REQUIRED, {"unlimited": True, "budget": truncate}),
            (REQUIRED, {"unlimited": True, "stop_ids": frozenset([0])}),
            (AUTO, {"unlimited": True}),
        ]
    ]
    assert counts == [len('{"city": "Oslo"}{}'), 2, 2, 2, 2]


def test_text_is_not_held_back_for_long():
    answer = speaker("qwen").hear('{"a": 1} <b> c', AUTO)
    assert answer.texts == ["", "", "", '{"a"', ":", "", " 1", "}", "", "", " <b", ">", "", " c"]


@pytest.mark.parametrize(
    ("family", "prompt", "text", "reasoning", "rest"),
    [
        ("qwen", "a: ", "<think>\nOne.\n\nTwo <b>.\n</think>\n\nHi </think>", "One.\n\nTwo <b>.", "Hi </think>"),
        ("hermes in text", "a: ", "\n<think>Hm</think> Hi", "Hm", " Hi"),
        ("qwen", "a: <think>\n", "Hm\n</think>\n\nHi", "Hm", "Hi"),
        ("qwen", "a: ", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("qwen", "a: ", "<think>Never </thi", "Never </thi", ""),
        ("qwen", "a: ", "\n<thin air> <think>", "", "\n<thin air> <think>"),
        ("qwen", "user: <think> a: ", "Hi", "", "Hi"),
        ("mistral args", "a: ", "[THINK]Hm[/THINK]Hi", "Hm", "Hi"),
    ],
)
def test_reasoning_is_apart_from_the_answer(family, prompt, text, reasoning, rest):
    assert parse(family, text, ReplyOptions(), prompt) == (reasoning, rest, [])


def test_reasoning_is_counted_and_neither_calls_nor_stop_strings_act_in_it():
    thought = f"<think>STOP <tool_call>{OSLO}</tool_call></think>"
    model = speaker("qwen")
    answer = model.hear(f"{thought}ST{model.two_calls(json.dumps({'city': 'STOP'}))}OP STOP more", AUTO, stops=["STOP"])
    assert (answer.reasoning, answer.text, len(answer.calls)) == (thought[7:-8], "STOP ", 2)
    assert (answer.reasoning_tokens, answer.finish_reason) == (len(model.ids(thought)), "tool_calls")


@pytest.mark.parametrize(
    ("options", "continued", "text"),
    [
        (ReplyOptions(), "", " a"),
        (AUTO, "", " a"),
        (ReplyOptions(), "So", "  a"),
        (ReplyOptions(format=ANYTHING), "", "  a"),
    ],
)
def test_a_new_turn_loses_the_space_that_marks_its_first_word(options, continued, text):
    model = Speaker(FAMILIES["mistral list"])
    model.codec.marks_first_word = True
    assert model.hear("  a", options, continued=continued).text == text


def test_an_answer_that_can_only_be_text_has_no_parser():
    none = replace(AUTO, choice=ToolChoice("none"))
    assert speaker("llama").hear("<|python_tag|>Hi", none).text == "Hi"
    assert speaker("llama").hear("Hi", none).pieces is None
    assert speaker("qwen").hear("Hi", ReplyOptions(), prompt="a: <think>\n\n</think>\n\n").pieces is None


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral args", "smollm2"])
def test_any_jumble_is_read_alike_and_text_without_calls_is_lost_nowhere(family):
    rng, calls = random.Random(0), speaker(family).two_calls()
    parts = [*speaker(family).family.special, "<tool_call>", "</tool_call>", OSLO, "```", *'{}[]",; \n\\é']
    for _ in range(60):
        start = rng.randrange(len(calls))
        text = "".join(rng.choices([*parts, calls[:start], calls[start:]], k=5))
        if "THINK" not in text:
            _, rest, found = parse(family, text)
            assert all(isinstance(json.loads(arguments), dict) for _, arguments in found)
            assert found or rest == text
