"""Turns a request's input into tokenized prompts, each with the grammar and the end markers of its answer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tierserve.engine.protocol import Description
from tierserve.errors import InvalidRequest
from tierserve.serving.conversation import Conversation
from tierserve.serving.request import GenerationRequest
from tierserve.text.chat import ChatEncoder, ChatTemplate
from tierserve.text.codec import Codec
from tierserve.text.grammars import AnswerFormat
from tierserve.text.infill import infill
from tierserve.text.prompt import Prompt, read_prompt
from tierserve.text.reply import ReplyBuilder, ReplyConfig, ReplyOptions
from tierserve.text.system import SystemMessages


class PreparedPrompt(NamedTuple):
    prompt: Prompt
    grammar: str | None
    end_ids: Sequence[int]  # these and `end_strings` end the answer, unless `ignore_eos` is set
    end_strings: Sequence[str] = ()
    reply: ReplyConfig | None = None  # in a conversation


class PromptBuilder:
    def __init__(self, model: Description, codec: Codec, *, trust_messages: bool) -> None:
        self.template = ChatTemplate(model.vocabulary)
        self._model, self._codec = model, codec
        self._system = SystemMessages(self.template)
        self._encoder = ChatEncoder(self.template, codec, trust_messages=trust_messages)
        self._replies = ReplyBuilder(model.vocabulary, codec, model.lineup.vocab_size)

    def prepare(self, request: GenerationRequest) -> Iterator[PreparedPrompt]:
        if isinstance(request.input, Conversation):
            yield self._chat(request, request.input)
            return
        grammar = self._replies.grammar(request.options.answer_format())
        for given in request.input:
            end_ids: Sequence[int] = self._model.vocabulary.eos_ids
            if request.suffix:
                if not isinstance(given, str):
                    raise InvalidRequest("suffix needs a prompt of text, not of token ids.", "suffix")
                filled = infill(self._model.vocabulary, given, request.suffix)
                given, end_ids = filled.text, list(filled.stop_ids)
            yield PreparedPrompt(self._read(request, given, "prompt"), grammar, end_ids)

    def encode(
        self, chat: Conversation, *, special: bool = False, context: int | None = None, truncate: bool = False
    ) -> Prompt:
        """Tokenizes a conversation. If it is far longer than `context`, it is refused, or with `truncate` cut."""
        turns = self._system.fitted([message.turn() for message in chat.messages])
        arranged = self._replies.conversation(turns, _reply_options(chat), chat.chat_template_kwargs)
        return self._encoder.prompt(
            arranged.messages,
            arranged.variables,
            tools=arranged.tools,
            add_generation_prompt=chat.starts_turn,
            continue_final_message=chat.continue_final_message,
            add_special_tokens=special,
            context=context,
            truncate=truncate,
        )

    def _chat(self, request: GenerationRequest, chat: Conversation) -> PreparedPrompt:
        options, context = request.options, self._model.lineup.seq_len
        truncate = options.truncate_prompt_tokens is not None
        whole = self.encode(chat, special=bool(request.add_special_tokens), context=context, truncate=truncate)
        prompt = self._read(request, whole, "messages")
        continued = chat.messages[-1].turn()["content"] if chat.continue_final_message else ""
        reply = self._replies.reply(_reply_options(chat, options.answer_format()), prompt.ids, continued)
        return PreparedPrompt(prompt, reply.grammar, self._model.vocabulary.eos_ids, self.template.stops, reply)

    def _read(self, request: GenerationRequest, given: str | list[int] | Prompt, param: str) -> Prompt:
        special = request.add_special_tokens is not False
        return read_prompt(
            given, self._codec, self._model, special=special, keep_last=self._keep_last(request), param=param
        )

    def _keep_last(self, request: GenerationRequest) -> int | None:
        context, keep = self._model.lineup.seq_len, request.options.truncate_prompt_tokens
        if keep == -1:
            answer = (
                min(request.soft_max_tokens or 1, context // 2) if request.max_tokens is None else request.max_tokens
            )
            return max(context - answer, 1)
        if keep is not None and not 0 < keep <= context:
            message = f"truncate_prompt_tokens must be -1, or from 1 to the context of {context}."
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return keep


def _reply_options(chat: Conversation, form: AnswerFormat | None = None) -> ReplyOptions:
    tools, choice = chat.offered()
    return ReplyOptions(
        tools=tools,
        choice=choice,
        format=form,
        effort=chat.reasoning_effort,
        thinking_tokens=chat.thinking_token_budget,
    )
