"""From a conversation to a prompt, by the model's chat template."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from jinja2 import TemplateError

from tierserve.errors import InvalidRequest, TierserveError
from tierserve.model.model import Vocabulary
from tierserve.text.codec import Codec
from tierserve.text.control import LiteralEncoder, control_tokens
from tierserve.text.jinja import render_template
from tierserve.text.masking import MaskFactory
from tierserve.text.prompt import Prompt, readable_end
from tierserve.text.sandbox import OverLimit
from tierserve.text.tools.formats import format_of

log = logging.getLogger("tierserve.text")

Objects = Sequence[Mapping[str, Any]]

PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
PLAIN_STOP = "\nUser:"  # a base model would go on to write the other side's turn
THINKING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]")
# Appended to a message that is to be continued, to find its end in the output. The space shows if the template trims.
_END_MARK = "7306514928837461 "
_OVER_LIMIT = "goes over its limit of time, memory or output"
_ALWAYS_OVER_LIMIT = (
    f"The model's chat template {_OVER_LIMIT} on one short message. Fix it, or use completions, not chat."
)


class ChatTemplate:
    """Renders messages in transformers' form: a tool call's arguments are an object, not a string of JSON."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.source = vocabulary.chat_template or PLAIN_TEMPLATE
        self.stops = [] if vocabulary.chat_template else [PLAIN_STOP]
        self._tokens = {"bos_token": vocabulary.bos_token or "", "eos_token": vocabulary.eos_token or ""}
        self._tokens |= vocabulary.other_tokens
        # A template that never ends is found now, so that no request waits for it. Completions still work without it.
        self._over_limit = set[str]()
        for source in filter(None, (vocabulary.chat_template, vocabulary.tool_template)):
            self._try_out(source)

    def render(
        self,
        messages: Objects,
        variables: Mapping[str, Any] | None = None,
        *,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        now: datetime | None = None,
    ) -> str:
        """The text ends where the assistant's turn begins, or with `continue_final_message` inside the last message."""
        turns = [_turn(message) for message in messages]
        if continue_final_message:
            _check_continuable(turns, add_generation_prompt)
            turns[-1]["content"] += _END_MARK
        given = {**(variables or {}), **({"tools": tools} if tools else {})}
        source = (given.get("tools") and self.vocabulary.tool_template) or self.source
        if source in self._over_limit:
            raise InvalidRequest(_ALWAYS_OVER_LIMIT, "messages")
        try:
            text = self._render(source, turns, given, add_generation_prompt, now)
        except OverLimit:
            message = f"The model's chat template {_OVER_LIMIT} for these messages. Send fewer, or other variables."
            raise InvalidRequest(message, "messages") from None
        except TierserveError:
            raise
        except Exception as error:  # the template's own, or a variable that cannot be sent to it
            message = f"The model's chat template cannot render these messages: {str(error)[:200]}"
            raise InvalidRequest(message, "messages") from error
        return _up_to_end_mark(text) if continue_final_message else text

    def _render(
        self, source: str, turns: Objects, given: Mapping[str, Any], starts_turn: bool, now: datetime | None
    ) -> str:
        own = {"messages": turns, "add_generation_prompt": starts_turn}
        variables = {"tools": None, "documents": None, **given, **self._tokens, **own}
        return render_template(source, variables, now or datetime.now())

    def _try_out(self, source: str) -> None:
        try:
            self._render(source, [{"role": "user", "content": "Hello"}], {}, True, None)
        except OverLimit:
            log.warning(_ALWAYS_OVER_LIMIT)
            self._over_limit.add(source)
        except TemplateError:  # it may still accept other messages
            pass


class ChatEncoder:
    """Gives a conversation's ids. Control tokens come from the template alone, unless `trust_messages`."""

    def __init__(self, template: ChatTemplate, codec: Codec, *, trust_messages: bool = False) -> None:
        self._template, self._codec = template, codec
        tokens = {} if trust_messages else control_tokens(template.vocabulary)
        spellings = {token.content: token.special for token in tokens.values()}
        source = template.vocabulary.tool_template or template.source
        # Calls are in a message's content if the template has no place for them, or if the reply was left unparsed.
        call_tags = [tag for tag in format_of(source).markers if "tool_calls" not in source or not spellings.get(tag)]
        self._mask_factory = MaskFactory(spellings, [*THINKING_TAGS, *call_tags])
        self._literal = LiteralEncoder(template.vocabulary.tokenizer, tokens)

    def prompt(
        self,
        messages: Objects,
        variables: Mapping[str, Any] | None = None,
        *,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        context: int | None = None,
        truncate: bool = False,
    ) -> Prompt:
        """A text that is far too long for `context` is refused unread, or with `truncate` only its end is read.

        `read_prompt` takes the result, and cuts it to an exact number of tokens.
        """
        render = partial(
            self._template.render,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            now=datetime.now(),
        )

        def end(text: str) -> str:
            return readable_end(text, self._codec, context, truncate=truncate, param="messages") if context else text

        def encode(text: str) -> list[int]:
            return self._codec.encode(end(text), special=add_special_tokens)

        usual = render(messages, variables, tools=tools)
        usual_ids = encode(usual)
        mask = self._mask_factory.for_text(usual)
        try:
            hidden = [mask.hide_message(message) for message in messages], mask.hide(variables), mask.hide(tools)
        except RecursionError:
            raise InvalidRequest("The tools, calls or template variables are nested too deeply.", "messages") from None
        text = masked = usual
        if hidden != (messages, variables, tools):
            text, masked = mask.reveal(render(hidden[0], hidden[1], tools=hidden[2]))
        ids = usual_ids if text == usual else encode(text)
        kept = end(text)
        kept_masked = masked[len(text) - len(kept) :]
        if not self._literal.has_only_template_tokens(ids, kept, kept_masked):
            ids = self._literal.encode(kept, kept_masked, special=add_special_tokens)
        # Masking can change the output of a template that looks for brackets in a message. The unmasked output is
        # kept if it has the same control tokens, since the messages have then added none.
        if text != usual and self._literal.control_ids(ids) == self._literal.control_ids(usual_ids):
            return Prompt(usual_ids, usual)
        return Prompt(ids, text)


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a key is there, so a null or an empty list of calls must be left out."""
    turn = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    turn.setdefault("content", "")
    if "reasoning_content" in turn:
        turn.setdefault("thinking", turn["reasoning_content"])  # some templates use this name
    return turn


def _check_continuable(turns: Objects, add_generation_prompt: bool) -> None:
    if add_generation_prompt:
        message = (
            "continue_final_message cannot go with add_generation_prompt, which starts a new turn: set it to false."
        )
        raise InvalidRequest(message, "continue_final_message")
    if not turns or not isinstance(turns[-1]["content"], str):
        raise InvalidRequest("continue_final_message needs a last message with text.", "continue_final_message")
    if "tool_calls" in turns[-1]:  # they come after its text, and would be cut off
        message = "continue_final_message cannot continue a message that has tool calls: send their results instead."
        raise InvalidRequest(message, "continue_final_message")


def _up_to_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        message = "The model's chat template leaves the last message out, so continue_final_message cannot continue it."
        raise InvalidRequest(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
