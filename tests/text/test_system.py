"""Every system message reaches the model, and a template that shows them all gets them as they are."""

from types import SimpleNamespace

import pytest

from tests.text.families import VOCAB_SIZE, Family, Speaker
from tierserve.errors import InvalidRequest
from tierserve.serving.conversation import Conversation
from tierserve.serving.prompts import PromptBuilder

TURNS = [("system", "A"), ("developer", "B"), ("user", "C"), ("assistant", "D"), ("system", "E"), ("user", "F")]


def prompt(shown):
    turn = "{% if m.role != 'system' or " + shown + " %}{{ m.role }} {{ m.content }}|{% endif %}"
    speaker = Speaker(Family("{% for m in messages %}" + turn + "{% endfor %}", [], [], ""))
    model = SimpleNamespace(vocabulary=speaker.vocabulary, lineup=SimpleNamespace(vocab_size=VOCAB_SIZE))
    chat = Conversation.read({"messages": [{"role": role, "content": text} for role, text in TURNS]})
    return PromptBuilder(model, speaker.codec, trust_messages=False).encode(chat).text


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("true", "system A|system B|user C|assistant D|system E|user F|"),
        ("loop.index < 3", "system A|system B|user C|assistant D|user E\n\nF|"),
        ("loop.first", "system A\n\nB|user C|assistant D|user E\n\nF|"),
        ("false", "user A\n\nB\n\nC|assistant D|user E\n\nF|"),
    ],
)
def test_no_system_message_is_lost(shown, expected):
    assert prompt(shown) == expected


def test_a_templates_own_refusal_stands():
    with pytest.raises(InvalidRequest, match="only one"):
        prompt("loop.first or raise_exception('only one')")
