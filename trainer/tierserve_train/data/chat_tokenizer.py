"""From conversations to ids to train on. Each answer follows the very prompt that the server would build for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.text.chat import ChatEncoder, ChatTemplate
from tierserve.text.codec import Codec
from tierserve.text.control import control_tokens
from tierserve.text.system import SystemMessages
from tierserve.text.tools.calls import ToolChoice, offered_tools
from tierserve.text.tools.history import arrange
from tierserve_train.data.errors import DataError
from tierserve_train.data.messages import Conversation
from tierserve_train.data.store import Chunk
from tierserve_train.data.tokenizer import end_of_text, role_template

# It needs no token that a base model lacks. The line break after a role keeps an answer from starting with a space.
DEFAULT_TEMPLATE = (
    "{# The roles are system, user and assistant. #}"
    "{{ bos_token or eos_token }}"
    "{% for message in messages %}"
    "{{ (message['role'] | capitalize) + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
ANOTHER_TEMPLATE = "give another template with --chat-template FILE"

_PROBE = Conversation(
    "A conversation of two turns",
    [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}],
    answers=[1],
    tools=[],
    variables={},
)


def chat_vocabulary(vocabulary: Vocabulary, template: str | None = None, fallback: str | None = None) -> Vocabulary:
    """What the tuned model is served with: a template that knows roles, and an end token that closes its answers.

    The template is the first of `template`, the vocabulary's own, `fallback` and the default.
    """
    eos_token = vocabulary.eos_token or vocabulary.tokenizer.id_to_token(end_of_text(vocabulary))
    if template or not role_template(vocabulary):
        template = template or fallback or DEFAULT_TEMPLATE
        vocabulary = replace(vocabulary, chat_template=template, tool_template=None, eos_token=eos_token)
    # A base model may come with its tuned sibling's template, and not yet stop at the token that closes a turn there.
    _, answer = ChatTokenizer(vocabulary, datetime.now()).exchange(_PROBE, 1)
    controls = control_tokens(vocabulary)
    closing = next((id for id in reversed(answer[-3:]) if id in controls), None)
    if closing is None or not set(answer).isdisjoint(vocabulary.eos_ids):
        return vocabulary
    return replace(vocabulary, eos_ids=(*vocabulary.eos_ids, closing))


class _DatedTemplate(ChatTemplate):
    """Some templates write the date, which must not change between a prompt and its answer."""

    def __init__(self, vocabulary: Vocabulary, now: datetime) -> None:
        super().__init__(vocabulary)
        self._now = now

    def render(self, *arguments: Any, **options: Any) -> str:
        options["now"] = self._now
        return super().render(*arguments, **options)


class ChatTokenizer:
    def __init__(self, vocabulary: Vocabulary, now: datetime) -> None:
        self._vocabulary, self._template = vocabulary, _DatedTemplate(vocabulary, now)
        self._codec = Codec(vocabulary, vocabulary.size)
        self._system, self._encoder = SystemMessages(self._template), ChatEncoder(self._template, self._codec)

    def __call__(self, conversations: Sequence[Conversation]) -> Chunk:
        sequences = [sequence for conversation in conversations for sequence in self.sequences(conversation)]
        ids = np.array([id for each, _ in sequences for id in each], np.int64)
        scored = np.array([flag for _, each in sequences for flag in each], np.bool_)
        text_bytes = sum(len(self._codec.plain_spellings[id]) for id in ids[scored].tolist())
        return Chunk(ids, text_bytes, scored, np.array([len(each) for each, _ in sequences]))

    def sequences(self, conversation: Conversation) -> Iterator[tuple[list[int], list[bool]]]:
        """Ids, and which of them are scored. Usually there is one such pair.

        A template may rewrite earlier turns, as Qwen3's drops their reasoning. The next answer then starts a new one.
        """
        ids, scored = list[int](), list[bool]()
        for index in conversation.answers:
            prompt, answer = self.exchange(conversation, index)
            answer = self._ended(answer)
            if prompt[: len(ids)] != ids:
                yield ids, scored
                ids, scored = [], []
            ids, scored = prompt + answer, scored + [False] * (len(prompt) - len(ids)) + [True] * len(answer)
        yield ids, scored

    def exchange(self, conversation: Conversation, index: int) -> tuple[list[int], list[int]]:
        """The prompt for the turn `index`, and what the template adds to it for that turn."""
        prompt = self._encode(conversation, index, add_generation_prompt=True)
        whole = self._encode(conversation, index + 1, add_generation_prompt=False)
        answer = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._after(prompt, whole)
        if not answer:
            raise DataError(
                f"{conversation.place}: the chat template does not write message {index + 1} as a continuation of "
                f"the prompt that asks for it, so there is no answer to learn: {ANOTHER_TEMPLATE}."
            )
        return prompt or [self._vocabulary.start_id], answer

    def _encode(self, conversation: Conversation, turns: int, *, add_generation_prompt: bool) -> list[int]:
        """The steps of the server's `PromptBuilder.encode`."""
        try:
            tools = offered_tools(conversation.tools, ToolChoice())
            source = (self._vocabulary.tool_template if tools else None) or self._template.source
            messages, offered, variables = arrange(self._system.fitted(conversation.turns[:turns]), tools, source)
            variables |= conversation.variables
            return self._encoder.prompt(
                messages, variables, tools=offered, add_generation_prompt=add_generation_prompt
            ).ids
        except InvalidRequest as error:
            reason = str(error).rstrip(".")
            raise DataError(f"{conversation.place}: {reason}. Fix the record, or {ANOTHER_TEMPLATE}.") from None

    def _after(self, prompt: list[int], whole: list[int]) -> list[int]:
        """The prompt's last characters and the answer's first may have merged into one token. This splits it."""
        spellings = self._codec.spellings
        pairs = enumerate(zip(prompt, whole, strict=False))
        at = next((at for at, (one, other) in pairs if one != other), len(whole))
        owed, spelt = b"".join(spellings[id] for id in prompt[at:]), b""
        while len(spelt) < len(owed) and at < len(whole):
            spelt, at = spelt + spellings[whole[at]], at + 1
        if not spelt.startswith(owed):
            return []
        rest, start = spelt.removeprefix(owed), []
        while rest:
            if not (known := [rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in self._ordinary_ids]):
                return []
            start.append(self._ordinary_ids[known[0]])
            rest = rest.removeprefix(known[0])
        return start + whole[at:]

    def _ended(self, answer: list[int]) -> list[int]:
        """Cuts the answer after its first end token. If it has none, one replaces its trailing white space."""
        ends = self._vocabulary.eos_ids
        if (end := next((at for at, id in enumerate(answer) if id in ends), None)) is not None:
            return answer[: end + 1]
        while answer and self._codec.spellings[answer[-1]].isspace():
            answer = answer[:-1]
        return [*answer, ends[0]]

    @cached_property
    def _ordinary_ids(self) -> dict[bytes, int]:
        controls = control_tokens(self._vocabulary)
        return {spelling: id for id, spelling in enumerate(self._codec.spellings) if id not in controls}
