"""Short templates in each family's manner, over a tokenizer of bytes and that family's markers."""

from functools import cache
from typing import NamedTuple

from tokenizers import Tokenizer

from tests.ladders import TOKENIZER
from tierserve.model.model import Vocabulary
from tierserve.scheduling.messages import Request, Token
from tierserve.text.answer import Answer
from tierserve.text.codec import Codec
from tierserve.text.detokenizer import StopChecker
from tierserve.text.prompt import Prompt
from tierserve.text.reply import ReplyBuilder
from tierserve.text.tools.calls import Tool

END, VOCAB_SIZE = 256, 272
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("weather", "Tells the weather.", CITY), Tool("weather_now"), Tool("clock")]

_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}"
_TURN = "{{ m.role }}: {{ m.content }}"
_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_THINK = "assistant: {% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_NINE = "{% if (c.id if c is defined else m.tool_call_id) | length != 9 %}{{ raise_exception('id') }}{% endif %}"


def _turns(inside="", calls=""):
    calls = "{% for c in m.tool_calls %}" + calls + "{% endfor %}" if calls else ""
    return "{% for m in messages %}" + inside + _TURN + calls + "|{% endfor %}"


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('System role not supported, or out of turn') }}{% endif %}"


_MISTRAL = "{% if m.role == 'tool' %}" + _NINE + "{% endif %}"
_MISTRAL += "{% if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}{{ 1 / 0 }}{% endif %}"
_LLAMA = "{% if m.role == 'tool' %}<|start_header_id|>ipython {% endif %}"
_LLAMA += "{% if 'tool_calls' in m and m.tool_calls | length != 1 %}{{ 1 / 0 }}{% endif %}"
_HERMES = _TOOLS + _turns(calls=f"<tool_call>{_CALL}</tool_call>")


class Family(NamedTuple):
    template: str
    special: list[str]
    ordinary: list[str]  # added tokens that are not special
    two_calls: str  # of weather and clock, where A and B stand for the arguments


def _listed(opening, closing="", more=""):
    return f'{opening}[{{"name": "weather", "arguments": A{more}}}, {{"name": "clock", "arguments": B}}]{closing}'


_TAGGED = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in [("weather", "A"), ("clock", "B")]
)
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

FAMILIES = {
    "qwen": Family(_HERMES + _THINK, [], _TAGS, _TAGGED),
    "hermes in text": Family(_HERMES + _THINK, [], [], _TAGGED),
    "smollm3": Family(
        "{% if xml_tools %}<tool_call> {{ xml_tools | tojson }}{% endif %}" + _turns() + _THINK, [], _TAGS, _TAGGED
    ),
    "llama": Family(
        _TOOLS + _turns(_LLAMA, _CALL.replace('"arguments"', '"parameters"')),
        ["<|python_tag|>"],
        [],
        '<|python_tag|>{"name": "weather", "parameters": A}; {"name": "clock", "parameters": B}',
    ),
    "mistral list": Family(
        _TOOLS + _turns(_MISTRAL, "[TOOL_CALLS]" + _NINE + _CALL), ["[TOOL_CALLS]"], [], _listed("[TOOL_CALLS] ")
    ),
    "mistral args": Family(
        _TOOLS + _turns(_MISTRAL, "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
        [],
        "[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]A[TOOL_CALLS]clock[ARGS]B",
    ),
    "phi": Family(
        _turns("{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
        [],
        ["<|tool_call|>", "<|/tool_call|>"],
        _listed("<|tool_call|>", "<|/tool_call|>"),
    ),
    "smollm2": Family("{# system #}" + _turns(), [], [], _listed("<tool_call>", "</tool_call>")),
    "gemma": Family(
        _turns(_refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")),
        [],
        [],
        _listed("<tool_call>", "</tool_call>"),
    ),
}


class Speaker:
    """One family's model, as far as the text layer sees it."""

    def __init__(self, family):
        self.family, tokenizer = family, Tokenizer.from_file(str(TOKENIZER))
        tokenizer.add_special_tokens(family.special)
        tokenizer.add_tokens(family.ordinary)
        self.vocabulary = Vocabulary(tokenizer, (END,), END, family.template)
        self.codec = Codec(self.vocabulary, VOCAB_SIZE)
        self.replies = ReplyBuilder(self.vocabulary, self.codec, VOCAB_SIZE)

    def ids(self, text):
        return self.codec.encode(text, special=False)

    def two_calls(self, first='{"city": "Oslo"}', second="{}"):
        before, after = self.family.two_calls.replace("[ARGS]A", "[ARGS] A").split(" A")
        head, _, tail = after.rpartition("B")
        return before + " " * (not before.endswith("]")) + first + head + second + tail

    def read(self, reply, request, tokens, end="stop", stops=()):
        answer = Answer(
            request,
            Prompt(request.prompt, None),
            reply.spellings(True),
            StopChecker(stops),
            reply.parser(request),
            reply.drops_space,
        )
        for token in tokens:
            if answer.add(token, 0.0):
                break
        answer.finish(end, 0.0)
        return answer

    def hear(self, text, options, prompt="assistant: ", end="stop", stops=(), continued="", **fields):
        """The answer if the model writes this text."""
        request = Request(id=0, prompt=self.ids(prompt), max_tokens=999, min_tier=0, max_tier=0, arrival=0, **fields)
        tokens = [Token(0, id, 0, False, None) for id in self.ids(text)]
        return self.read(self.replies.reply(options, request.prompt, continued), request, tokens, end, stops)


@cache
def speaker(name):
    return Speaker(FAMILIES[name])
