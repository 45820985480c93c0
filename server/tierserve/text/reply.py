"""Tools, reasoning and structured output for one model. `serving/` takes a chat through it like this:

    options = ReplyOptions(tools=..., choice=..., format=..., effort=...)
    messages, tools, variables = replies.conversation(messages, options, chat_template_kwargs)
    prompt = ...  # the template, rendered with those three
    reply = replies.reply(options, prompt.ids)
    request = Request(..., sampling=Sampling(..., grammar=reply.grammar), thinking=reply.thinking)
    spellings = reply.spellings(skip_special_tokens)
    answer = Answer(request, prompt, spellings, stops, reply.parser(request), reply.drops_space)

A completion has no template, and needs only `replies.grammar(format)`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tierserve.model.model import Vocabulary
from tierserve.scheduling.messages import Request, Thinking
from tierserve.text.codec import Codec
from tierserve.text.grammars import AnswerFormat, GrammarCompiler, check_size
from tierserve.text.parser import AnswerParser
from tierserve.text.reasoning import Effort, ReasoningFormat
from tierserve.text.tools.calls import Tool, ToolChoice, offered_tools
from tierserve.text.tools.formats import format_of
from tierserve.text.tools.grammar import CallGrammars
from tierserve.text.tools.history import TemplateInput, arrange
from tierserve.text.tools.reader import ExpectedCalls

PROMPT_END_TOKENS = 16  # enough to hold a marker of reasoning and the white space after it


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """What a request asks of its answer."""

    tools: Sequence[Tool] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    format: AnswerFormat | None = None  # of an answer that makes no call
    effort: Effort | None = None  # None leaves it to the template, and "none" turns thinking off
    thinking_tokens: int | None = None  # the budget for thinking; above 0 it turns thinking on, and 0 turns it off


@dataclass(frozen=True)
class ReplyConfig:
    """How the answers to one request are constrained and parsed."""

    grammar: str | None  # for `Sampling.grammar`
    thinking: Thinking | None  # for `Request.thinking`
    drops_space: bool  # for `Answer`
    _expected: ExpectedCalls | None
    _spellings: tuple[list[bytes], list[bytes]]
    _eos_ids: frozenset[int]

    def spellings(self, skip_special_tokens: bool) -> list[bytes]:
        """Markers that the parser needs are never skipped."""
        return self._spellings[skip_special_tokens]

    def parser(self, request: Request) -> AnswerParser | None:
        """None if the answer can only be text."""
        if not (self.thinking or self._expected):
            return None
        runs_to_end = request.unlimited and request.budget.on_miss != "truncate" and request.stop_ids <= self._eos_ids
        return AnswerParser(self.thinking, self._expected, eager=runs_to_end)


class ReplyBuilder:
    """May be called from several threads. All three methods raise `InvalidRequest`, and may take a second."""

    def __init__(self, vocabulary: Vocabulary, codec: Codec, vocab_size: int) -> None:
        self._codec, self._tokenizer, self._template = codec, vocabulary.tokenizer, vocabulary.chat_template or ""
        self._tool_template = vocabulary.tool_template or self._template
        self._call_format, self._compiler = format_of(self._tool_template), GrammarCompiler(vocabulary, vocab_size)
        self._reasoning = ReasoningFormat(vocabulary, self._template, cache(self._encode))
        self._calls = CallGrammars(self._call_format, self._ids(self._call_format.markers), self._compiler)
        self._spellings, self._eos_ids = cache(self._spellings_with_markers), frozenset(vocabulary.eos_ids)

    def conversation(
        self, messages: Sequence[Mapping[str, Any]], options: ReplyOptions, variables: Mapping[str, Any]
    ) -> TemplateInput:
        """The messages, tools and variables to render the template with. The caller's own variables win.

        A message has a `role` and a `content` string. An assistant's may have `tool_calls`, a list of `ToolCall`, and
        `reasoning_content`. One whose role is `tool` has the `tool_call_id` of an earlier call.
        """
        for tool in options.tools:
            check_size(tool.parameters, f"The schema in the tool {tool.name[:128]}", "tools")
        tools = offered_tools(options.tools, options.choice)
        conversation = arrange(messages, tools, self._tool_template if tools else self._template)
        conversation.variables.update(self._reasoning.variables(options.effort, options.thinking_tokens), **variables)
        return conversation

    def reply(self, options: ReplyOptions, prompt: Sequence[int], continued: str = "") -> ReplyConfig:
        """`continued` is the content of a final message that the answer carries on."""
        tools, choice = offered_tools(options.tools, options.choice), options.choice
        grammar, expected = self.grammar(options.format), None
        if tools:
            constrained = bool(choice.forced or grammar or not choice.parallel or any(tool.strict for tool in tools))
            expected = ExpectedCalls(
                self._call_format, frozenset(tool.name for tool in tools), constrained, grammar is None
            )
            grammar = self._calls.grammar(tools, choice, grammar) if constrained else grammar
        thinking = None
        if self._reasoning.markers:
            end = self._codec.decode(prompt[-PROMPT_END_TOKENS:])
            thinking = self._reasoning.thinking(end, continued, options.effort, options.thinking_tokens)
        if thinking and (options.format or choice.forced):  # the grammar leaves no room to go on reasoning
            thinking = replace(thinking, out_of_time_ids=[])
        kept = self._spellings(bool(thinking), bool(expected))
        drops_space = self._codec.marks_first_word and not (continued or options.format)
        return ReplyConfig(grammar, thinking, drops_space, expected, (self._codec.spellings, kept), self._eos_ids)

    def grammar(self, form: AnswerFormat | None) -> str | None:
        return self._compiler.grammar(form) if form else None

    def _spellings_with_markers(self, thinking: bool, calls: bool) -> list[bytes]:
        spellings = self._codec.plain_spellings.copy()
        for id in self._ids(self._reasoning.markers * thinking + self._call_format.markers * calls).values():
            spellings[id] = self._codec.spellings[id]
        return spellings

    def _ids(self, markers: list[str]) -> dict[str, int]:
        """The ids of those markers that are one token."""
        ids = {marker: self._tokenizer.token_to_id(marker) for marker in markers}
        return {marker: id for marker, id in ids.items() if id is not None and id < len(self._codec.spellings)}

    def _encode(self, text: str) -> list[int]:
        """The ids of a text in mid-answer, where a tokenizer adds no space before it."""
        if ids := self._ids([text]):
            return [ids[text]]
        encoded = self._codec.encode(text, special=False)
        return encoded[1:] if encoded and self._codec.spellings[encoded[0]] == b" " else encoded
