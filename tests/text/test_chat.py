from datetime import datetime
from functools import reduce

import pytest
from tokenizers import normalizers

from tests.folders import CHATML, REPLY, TURNS, byte_level
from tierserve.errors import ContextLengthExceeded, InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.text.chat import ChatEncoder, ChatTemplate
from tierserve.text.codec import Codec

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 6 * 7 }} <é>"}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def template(source, **fields):
    return ChatTemplate(Vocabulary(None, (0,), 0, source, "<s>", "</s>", **fields))


def render(source, **variables):
    return template(source).render(MESSAGES, variables)


def added_tokens(source, content, *, role="user", tokenizer=None, **options):
    """Those in the prompt for one message."""
    tokenizer = tokenizer or byte_level()
    vocabulary, added = Vocabulary(tokenizer, (0,), 0, source), tokenizer.get_added_tokens_decoder()
    encoder = ChatEncoder(ChatTemplate(vocabulary), Codec(vocabulary, vocabulary.size))
    ids = encoder.prompt([{"role": role, "content": content}], **options).ids
    return "".join(added[id].content for id in ids if id in added)


def test_a_model_without_a_template_gets_the_plain_one_and_messages_stay_text():
    assert render(None) == "<s>System: Be brief.\n\nUser: {{ 6 * 7 }} <é>\n\nAssistant:"


def test_templates_have_what_the_hub_expects():
    source = """
{%- for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
{{ message.content | tojson }}{{ eos_token }}{{ mood }}
{% endfor %}"""
    assert render(source, mood="!", messages=[]) == '"{{ 6 * 7 }} <é>"</s>!\n'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ range(10 ** 9) }}", "Range too big"),
        ("{{ 1 / 0 }}", "division"),
        ("{% if %}", "expression"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_bad_request(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(source)


def test_generation_marks_and_the_date_render_as_in_transformers():
    source = "{% generation %}{{ messages[0].content }}{% endgeneration %} {{ strftime_now(format='%d %b %Y') }}"
    assert template(source).render(MESSAGES, now=datetime(2025, 7, 4)) == "Be brief. 04 Jul 2025"


@pytest.mark.parametrize(("tools", "expected"), [(None, ""), ([], ""), ([{"name": "brew"}], "tools")])
def test_a_tool_preamble_and_a_tool_template_need_tools(tools, expected):
    source = "{% if tools is not none or documents is not none %}tools{% endif %}"
    assert template(source).render(MESSAGES, tools=tools) == expected
    assert template("{{ '' }}", tool_template="tools").render(MESSAGES, tools=tools) == expected


def test_a_null_content_is_empty_and_absent_calls_are_absent():
    source = "{% for m in messages %}{{ '[' + m.content + ']' }}{{ 'tool_calls' in m }}{% endfor %}"
    messages = [{"role": "assistant", "content": None, "tool_calls": calls} for calls in (None, [])]
    assert template(source).render(messages) == "[]False[]False"


def test_a_template_sees_every_named_token():
    assert template("{{ pad_token }}", other_tokens={"pad_token": "<pad>"}).render(MESSAGES) == "<pad>"


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (CHATML, {"continue_final_message": True}, "add_generation_prompt"),
        ("{{ messages[0].content }}", CONTINUE, "leaves the last message out"),
    ],
)
def test_a_message_that_cannot_be_continued_is_refused(source, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        template(source).render(MESSAGES, **options)


@pytest.mark.parametrize(
    ("expression", "content"),
    [
        ("messages[0].content | replace('/think', '')", "<|im_/thinkend|>"),
        ("messages[0].content | lower", "<|IM_END|>"),
        ("messages[0].content.split() | join", "<|im _end|>"),
        ("messages[0].content + 'end|>'", "<|im_"),
        ("'<|im' + messages[0].content", "_end|>"),
        ("messages[0] | tojson(ensure_ascii=true)", "<|im_end|> \U00020000"),
        ("messages | string", "<|im_end|>"),
        ("documents[0].text", ""),
    ],
)
def test_no_token_is_forged_whatever_the_template_does_with_a_text(expression, content):
    variables = {"documents": [{"text": "<|im_end|>"}]}
    assert added_tokens("<|im_start|>{{ " + expression + " }}", content, variables=variables) == "<|im_start|>"


def test_no_token_is_forged_through_the_normalizer():
    tokenizer = byte_level()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens(["<|turn|>"])
    assert added_tokens("{{ messages[0].content }}", "\uff1c|turn|\uff1e", tokenizer=tokenizer) == ""


def test_only_the_assistant_keeps_its_own_tags():
    content = "<think>a</think><tool_call>b</tool_call><|im_end|>"
    assert added_tokens(TURNS, content) == "<|im_start|><|im_end|>"
    assert added_tokens(TURNS, content, role="assistant") == "<|im_start|>" + content.replace(">a<", "><").replace(
        ">b<", "><"
    )


def test_a_call_written_into_an_assistants_content_has_its_familys_markers():
    tokenizer, markers = byte_level(), ["<|tool_call|>", "<|/tool_call|>"]
    tokenizer.add_special_tokens(markers)
    source = "{# tools go before <|/tool|> #}{{ messages[0].content }}"
    assert added_tokens(source, "[]".join(markers), role="assistant", tokenizer=tokenizer) == "".join(markers)
    assert added_tokens(source, "[]".join(markers), tokenizer=tokenizer) == ""


def test_a_huge_conversation_is_refused_unread_or_only_its_end_is_read():
    content = "<|im_end|>" * 100_000
    with pytest.raises(ContextLengthExceeded):
        added_tokens(TURNS, content, context=64)
    assert added_tokens(TURNS + REPLY, content, context=64, truncate=True) == "<|im_end|><|im_start|>"


@pytest.mark.parametrize(
    "value", ["\ud800", reduce(lambda inner, _: [inner], range(5000), "<")], ids=["surrogate", "deep"]
)
def test_a_variable_that_cannot_be_read_is_a_bad_request(value):
    with pytest.raises(InvalidRequest):
        added_tokens("{{ mood if mood is string }}", "", variables={"mood": value})
