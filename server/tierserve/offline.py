"""Generation in the caller's own process, with no server. Options are checked exactly as the server checks them."""

import os
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from tierserve.engine.config import EngineConfig
from tierserve.engine.launch import Launch
from tierserve.errors import InvalidRequest, TierserveError
from tierserve.serving.conversation import Conversation
from tierserve.serving.events import pieces_between
from tierserve.serving.fields import ONE_OR_MANY, Ids
from tierserve.serving.input_processor import InputProcessor
from tierserve.serving.input_settings import InputSettings
from tierserve.serving.options import Options
from tierserve.serving.request import GenerationRequest
from tierserve.serving.tiers import ServedModel
from tierserve.text.answer import Answer
from tierserve.text.pieces import Reasoning, Text
from tierserve.text.tools.calls import ToolCall

__all__ = ["LLM", "Completion", "ToolCall"]

ModelSource = str | os.PathLike[str]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

OPTIONS = (
    "max_tokens min_tokens stop stop_token_ids ignore_eos temperature top_p top_k min_p seed presence_penalty "
    "frequency_penalty repetition_penalty logit_bias response_format structured_outputs truncate_prompt_tokens"
)
CHAT_OPTIONS = (
    "tools tool_choice parallel_tool_calls reasoning_effort thinking_token_budget chat_template_kwargs "
    "continue_final_message"
)


class _OfflineOptions(Options):
    max_tokens: int | None = Field(None, ge=0)


class _TextRequest(_OfflineOptions):
    prompt: Annotated[Annotated[str, Tag("<one>")] | Annotated[Ids, Tag("<many>")], ONE_OR_MANY]
    suffix: str = ""


class _ChatRequest(_OfflineOptions, Conversation):
    pass


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    tier: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in optional.items() if value}


class LLM:
    """A loaded ladder or supernet. Use it from one thread at a time.

    `model` is a folder, a Hugging Face repository id or `random:PRESET`; left out, it is the bundled supernet.
    A list of up to five is a ladder, and each may end in `:DTYPE`. The other arguments are those of `tierserve serve`.
    """

    def __init__(
        self,
        model: ModelSource | Sequence[ModelSource] | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | None = None,
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        backend: Literal["auto", "native", "triton", "torch"] = "auto",
        dtype: Literal["auto", "float32", "bfloat16", "int8", "int4"] = "auto",
        threads: int | None = None,
        kv_cache_mb: float | None = None,
        rope_rounding: Literal["auto", "none", "bfloat16"] = "auto",
        sampling_defaults: Literal["model", "neutral"] = "model",
        special_tokens_in_messages: Literal["text", "tokens"] = "text",
    ) -> None:
        input_settings = InputSettings(sampling_defaults, special_tokens_in_messages)
        config = EngineConfig(
            device, backend, dtype, threads, kv_cache_mb, calibrate=False, rope_rounding=rope_rounding
        )
        sources = [model] if isinstance(model, str | os.PathLike) else model or []
        self._engine, loaded = Launch(
            [os.fspath(source) for source in sources], revision, tokenizer, config
        ).in_this_process()
        served = ServedModel(loaded.lineup, loaded.name, loaded.lineup.tiers[-1].index)
        self._processor = InputProcessor(loaded, served, input_settings)
        self._max_running = config.max_running
        self._open: dict[int, Answer] = {}

    @property
    def tiers(self) -> list[str]:
        """The tiers' names, lowest first."""
        return [tier.name for tier in self._processor.model.lineup.tiers]

    def generate(
        self, prompts: str | Sequence[Prompt], *, tier: str | Sequence[str] | None = None, **options: Any
    ) -> list[Completion]:
        """Answers all the prompts in shared steps, and returns one completion for each, in order.

        A prompt is text, token ids, or a list of chat messages. `tier` is one name for all, or one for each.
        `options` are the sampling and stopping fields of the HTTP API, such as `max_tokens` and `temperature`.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        tiers = [tier] * len(prompts) if tier is None or isinstance(tier, str) else tier
        if len(tiers) != len(prompts):
            raise InvalidRequest(f"{len(prompts)} prompts have {len(tiers)} tiers: give one, or one for each.", "tier")
        answers = [self._prepare(prompt, name, options) for prompt, name in zip(prompts, tiers, strict=True)]
        for _ in self._run(answers):
            pass
        return [
            Completion(
                text=answer.text,
                token_ids=answer.ids,
                tier=self.tiers[answer.tier],
                finish_reason=answer.finish_reason,
                reasoning=answer.reasoning,
                tool_calls=answer.calls,
            )
            for answer in answers
        ]

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tier: str | None = None,
        **options: Any,
    ) -> Completion:
        """Answers one conversation. Messages, tools and options are those of `/v1/chat/completions`."""
        if not _is_chat(messages):
            raise InvalidRequest('Give a list of messages, such as [{"role": "user", "content": "Hi"}].', "messages")
        return self.generate([messages], tier=tier, tools=list(tools or ()), **options)[0]

    def stream(
        self, prompt: Prompt, *, tier: str | None = None, include_reasoning: bool = False, **options: Any
    ) -> Generator[str, None, None]:
        """Yields one answer's text, a token at a time. A token that adds no whole character to it yields ''.

        With `include_reasoning`, the reasoning comes first, and a blank line after it.
        """
        if options.get("tools"):
            raise InvalidRequest("stream yields only text, so it would lose the calls: use chat with tools.", "tools")
        answer, sent, gap = self._prepare(prompt, tier, options), 0, ""
        for _ in self._run([answer]):
            while sent < len(answer.ids):
                sent, text = sent + 1, ""
                for piece in pieces_between(answer, sent - 1, sent, last=bool(answer.end) and sent == len(answer.ids)):
                    if isinstance(piece, Text):
                        text, gap = text + gap + piece.text, ""
                    elif isinstance(piece, Reasoning) and include_reasoning:
                        text, gap = text + piece.text, "\n" if piece.text.endswith("\n") else "\n\n"
                yield text

    def _prepare(self, prompt: Prompt, tier: str | None, options: Mapping[str, Any]) -> Answer:
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InvalidRequest("Give a list of prompts, each of them text, a list of ids or messages.", "prompt")
        known = f"{OPTIONS} {CHAT_OPTIONS if _is_chat(prompt) else 'suffix'}".split()
        if unknown := sorted(options.keys() - known):
            raise InvalidRequest(f"Unknown option {unknown[0]}: use {', '.join(known)}.", unknown[0])
        fields = {**options, "tier": tier}
        if isinstance(bias := options.get("logit_bias"), Mapping):  # JSON's keys are strings; Python's need not be
            fields["logit_bias"] = {str(id): value for id, value in bias.items()}
        if _is_chat(prompt):
            chat = _ChatRequest.read(fields | {"messages": list(prompt)})
            request = GenerationRequest(input=chat, options=chat, max_tokens=chat.max_tokens)
        else:
            text = _TextRequest.read(fields | {"prompt": prompt if isinstance(prompt, str) else list(prompt)})
            request = GenerationRequest(
                input=[text.prompt], options=text, max_tokens=text.max_tokens, suffix=text.suffix
            )
        return self._processor.process(request, time.monotonic()).answers[0]

    def _run(self, answers: list[Answer]) -> Generator[None, None, None]:
        """Yields after each step. If it is interrupted, its requests leave the engine with it."""
        waiting, running = answers[::-1], list[Answer]()
        try:
            while waiting or running:
                while waiting and len(running) < self._max_running:
                    running.append(answer := waiting.pop())
                    self._open[answer.request.id] = answer
                    if not isinstance(self._engine.submit([answer.request]), list):
                        raise TierserveError("The engine's queue is full: finish or close some streams.")
                self._step()
                if failed := next((answer for answer in running if answer.end == "error"), None):
                    raise TierserveError(f"Generation failed: {failed.failure}")
                running = [answer for answer in running if not answer.end]
                yield
        finally:
            for answer in running:
                if self._open.pop(answer.request.id, None):
                    self._engine.abort(answer.request.id)

    def _step(self) -> None:
        report, now = self._engine.step(lambda: False), time.monotonic()
        for token in report.tokens:
            if (answer := self._open.get(token.request)) and answer.add(token, now):
                self._engine.abort(token.request, answered=True)
                self._open.pop(token.request).finish("stop", now)
        for ending in report.endings:
            if answer := self._open.pop(ending.request, None):
                answer.failure = ending.message
                answer.finish(ending.reason, now)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)
