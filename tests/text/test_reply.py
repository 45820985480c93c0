"""Tools and their history reach each family's template, and each grammar allows what it should and no more."""

import json
from dataclasses import replace

import pytest

from tests.text.families import CITY, END, FAMILIES, TOOLS, VOCAB_SIZE, Family, Speaker, speaker
from tierserve.engine.grammar import Grammars
from tierserve.errors import InvalidRequest
from tierserve.text.chat import ChatTemplate
from tierserve.text.grammars import AnswerFormat
from tierserve.text.reply import ReplyOptions
from tierserve.text.tools.calls import Tool, ToolCall, ToolChoice

CALLS = [ToolCall("call_first", "weather", '{"city": "Oslo"}'), ToolCall("call_second", "clock", "")]
HISTORY = [
    {"role": "user", "content": "Question"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "content": "Rain", "tool_call_id": "call_first"},
    {"role": "tool", "content": "Noon", "tool_call_id": "call_second"},
    {"role": "user", "content": "Thanks"},
]
STRICT = [replace(tool, strict=True) for tool in TOOLS]
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}


def render(model, messages, options, **variables):
    messages, tools, variables = model.replies.conversation(messages, options, variables)
    return ChatTemplate(model.vocabulary).render(messages, variables, tools=tools)


def allows(model, options, text):
    constraint = Grammars(model.vocabulary, VOCAB_SIZE).start(model.replies.reply(options, [0]).grammar)
    return constraint.try_accept(model.ids(text)) and constraint.allowed()[END]


@pytest.mark.parametrize("mode", ["auto", "none"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_and_results_reach_the_model(family, mode):
    before = repr(HISTORY)
    prompt = render(speaker(family), HISTORY, ReplyOptions(tools=TOOLS, choice=ToolChoice(mode)))
    assert ("Tells the weather." in prompt) == (mode == "auto")
    places = [prompt.index(part) for part in ("Question", '{"city": "Oslo"}', "Rain", "Noon", "Thanks")]
    assert places == sorted(places)
    assert places[1] < prompt.index("clock", places[1]) < places[3]
    assert repr(HISTORY) == before


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_without_tools_is_left_alone(family):
    messages = [{"role": "system", "content": "a"}, *[{"role": "user", "content": "b"}] * 2]
    assert speaker(family).replies.conversation(messages, ReplyOptions(), {"x": 1}) == (messages, None, {"x": 1})


@pytest.mark.parametrize("family", FAMILIES)
def test_results_are_shown_in_the_order_of_their_calls(family):
    swapped, options = [HISTORY[index] for index in (0, 1, 3, 2, 4)], ReplyOptions(tools=TOOLS)
    assert render(speaker(family), swapped, options) == render(speaker(family), HISTORY, options)


@pytest.mark.parametrize("arguments", ['{"city": "\\ud83d"}', '{"city": ', "[1]"])
@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_that_are_no_sound_object_can_still_be_shown(family, arguments):
    called = {"role": "assistant", "content": "", "tool_calls": [CALLS[0]._replace(arguments=arguments)]}
    assert b"Rain" in render(speaker(family), [HISTORY[0], called, HISTORY[2]], ReplyOptions(tools=TOOLS)).encode()


def test_the_plain_format_is_as_documented():
    system, *rest = speaker("smollm2").replies.conversation(HISTORY, ReplyOptions(tools=TOOLS), {}).messages
    assert system["role"] == "system"
    assert [message["content"] for message in rest] == [
        "Question",
        speaker("smollm2").two_calls(),
        "The tool weather returned: Rain\n\nThe tool clock returned: Noon\n\nThanks",
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_allows_the_calls_that_the_choice_allows(family):
    model = speaker(family)
    good, bad, lead = model.two_calls(), model.two_calls('{"city": 1}'), "" if family == "llama" else "Let me see.\n"
    texts = [good, bad, lead + good, lead + bad, "Hello <b>", '{"n": 1}']

    def allowed(tools, **options):
        return [bool(allows(model, ReplyOptions(tools=tools, **options), text)) for text in texts]

    assert allowed(TOOLS, choice=ToolChoice("required")) == [True, False, not lead, False, False, False]
    assert allowed(STRICT) == [True, False, True, False, True, family != "llama"]
    assert allowed(TOOLS, choice=ToolChoice(parallel=False)) == [False, False, False, False, True, family != "llama"]
    assert allowed(TOOLS, choice=ToolChoice(name="weather")) == [False] * 6
    assert allowed(TOOLS, format=AnswerFormat("json", NUMBER)) == [True, True, not lead, not lead, False, True]


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("regex", r"\d+/\d+", "12/3", "12/"),
        ("choice", ["yes", 'a "b"\né\x7f', "yes!"], 'a "b"\né\x7f', "ye"),
        ("grammar", 'start: "a" | "(" start ")"', "((a))", "((a)"),
        ("grammar", '?start: NUMBER "!"\n%import common.NUMBER', "1.5!", "!"),
        ("grammar", 'root ::= "(" item ")"\nitem ::= [a-c]+', "(cab)", "(d)"),
    ],
)
def test_other_grammars(kind, value, good, bad):
    for tools in ([], TOOLS):
        options = ReplyOptions(tools=tools, format=AnswerFormat(kind, value))
        assert allows(speaker("qwen"), options, good)
        assert not allows(speaker("qwen"), options, bad)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "(a"),
        ("regex", "a" * 200_000),
        ("regex", "\ud800"),
        ("choice", []),
        ("choice", ["\ud800"]),
        ("grammar", "start: missing"),
        ("grammar", ""),
        ("grammar", '{"grammars": [{"lark_grammar": "start: /a/"}]}'),
        ("grammar", "root ::= ("),
        ("grammar", "root ::= " + "(" * 10_000),
        ("grammar", "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(300)) + 'r300 ::= "a"'),
        ("grammar", "start: " + "(" * 20_000),
        ("grammar", "start: <[99999]>"),
        ("json", {"type": "nothing"}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_grammar_names_its_field(kind, value):
    with pytest.raises(InvalidRequest, match="the_field") as raised:
        speaker("qwen").replies.grammar(AnswerFormat(kind, value, "the_field"))
    assert raised.value.param == "the_field"


@pytest.mark.parametrize(
    ("tools", "choice", "messages", "param", "words"),
    [
        ([Tool('a"b')], ToolChoice(), [], "tools", "letters"),
        ([Tool("a"), Tool("a")], ToolChoice(), [], "tools", "Two tools"),
        ([], ToolChoice("required"), [], "tool_choice", "no tools"),
        (TOOLS, ToolChoice(name="rain"), [], "tool_choice", "weather, weather_now"),
        ([Tool("big", "", {"title": "a" * 200_000})], ToolChoice(), [], "tools", "tool big has 200"),
        ([*TOOLS, Tool("odd", "", {"$ref": "#/nowhere"})], ToolChoice("required"), [], "tools", "tool odd"),
        ([Tool("odd", "", {"type": "string"}, strict=True)], ToolChoice(), [], "tools", "tool odd"),
        ([], ToolChoice(), HISTORY[2:], "messages", "call_first"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, messages, param, words):
    replies, options = speaker("qwen").replies, ReplyOptions(tools=tools, choice=choice)
    with pytest.raises(InvalidRequest, match=words) as raised:
        replies.conversation(messages, options, {}), replies.reply(options, [0])
    assert raised.value.param == param


def test_a_schema_that_no_grammar_follows_may_still_describe_a_tool():
    tool = Tool("odd", "", {**CITY, "not": {"required": ["town"]}})
    assert json.dumps(tool.parameters) in render(speaker("qwen"), HISTORY[:1], ReplyOptions(tools=[tool]))
    assert speaker("qwen").replies.reply(ReplyOptions(tools=[tool]), [0]).grammar is None


LEVELS = Family("{{ reasoning_effort }} <think>", [], [], "")
ALWAYS = Family("<think>\n", [], [], "")


@pytest.mark.parametrize(
    ("family", "options", "variables", "prompt_end", "most"),
    [
        (FAMILIES["qwen"], ReplyOptions(), {}, "assistant: ", None),
        (FAMILIES["qwen"], ReplyOptions(effort="low"), {}, "assistant: ", 1024),
        (FAMILIES["qwen"], ReplyOptions(effort="low", thinking_tokens=50), {}, "assistant: ", 50),
        (FAMILIES["qwen"], ReplyOptions(effort="none"), {}, "</think>\n\n", "off"),
        (FAMILIES["qwen"], ReplyOptions(effort="high"), {"enable_thinking": False}, "</think>\n\n", "off"),
        (LEVELS, ReplyOptions(effort="low"), {}, "low <think>", None),
        (ALWAYS, ReplyOptions(effort="none"), {}, "<think>", 0),
        (FAMILIES["smollm2"], ReplyOptions(effort="high"), {}, "|", "off"),
    ],
)
def test_effort_sets_the_templates_variable_or_a_cap(family, options, variables, prompt_end, most):
    model = Speaker(family)
    prompt = render(model, HISTORY[:1], options, **variables)
    thinking = model.replies.reply(options, model.ids(prompt)).thinking
    assert prompt.endswith(prompt_end)
    assert (thinking.max_tokens if thinking else "off") == most


@pytest.mark.parametrize(("continued", "begun"), [("<think>So", True), ("<think>a</think>So", None), ("So", None)])
def test_a_continued_message_may_be_in_mid_thought(continued, begun):
    thinking = speaker("qwen").replies.reply(ReplyOptions(), speaker("qwen").ids(continued), continued).thinking
    assert (thinking and thinking.begun) == begun
