"""Generation in the caller's own process, with no server. Options are checked exactly as the server checks them."""

import os
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierserve.api.planner import Planner
from tierserve.api.schemas import ChatRequest, CompletionRequest
from tierserve.api.terms import Offer
from tierserve.engine.config import EngineConfig
from tierserve.engine.launch import Launch
from tierserve.errors import InvalidRequest, TierserveError
from tierserve.scheduling.budget import Budget
from tierserve.text.answer import Answer

Source = str | os.PathLike[str]
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

OPTIONS = (
    "max_tokens min_tokens stop stop_token_ids ignore_eos temperature top_p top_k min_p seed presence_penalty "
    "frequency_penalty repetition_penalty logit_bias response_format truncate_prompt_tokens"
)


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    tier: str
    finish_reason: Literal["stop", "length"]


class LLM:
    """A loaded ladder or supernet. Use it from one thread at a time.

    `model` is a folder, a Hugging Face repository id or `random:PRESET`; left out, it is the bundled supernet.
    A list of up to five is a ladder, and each may end in `:DTYPE`. The other arguments are those of `tierserve serve`.
    """

    def __init__(
        self,
        model: Source | Sequence[Source] | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | None = None,
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        backend: Literal["auto", "native", "triton", "torch"] = "auto",
        dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto",
        threads: int | None = None,
        kv_cache_mb: float | None = None,
    ) -> None:
        config = EngineConfig(device, backend, dtype, threads, kv_cache_mb, calibrate=False)
        sources = [model] if isinstance(model, str | os.PathLike) else model or []
        self._engine, loaded = Launch([os.fspath(source) for source in sources], revision, tokenizer, config)()
        self._planner = Planner(loaded, Offer(loaded.lineup, loaded.name, loaded.lineup.tiers[-1].index, Budget()))
        self._window = config.max_running
        self._open: dict[int, Answer] = {}

    @property
    def tiers(self) -> list[str]:
        """The tiers' names, lowest first."""
        return [tier.name for tier in self._planner.model.lineup.tiers]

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
        answers = [self._plan(prompt, name, options) for prompt, name in zip(prompts, tiers, strict=True)]
        for _ in self._run(answers):
            pass
        return [
            Completion(
                text=answer.text,
                token_ids=answer.ids,
                tier=self.tiers[answer.tier],
                finish_reason=answer.finish_reason,
            )
            for answer in answers
        ]

    def stream(self, prompt: Prompt, *, tier: str | None = None, **options: Any) -> Generator[str, None, None]:
        """Yields one answer's text, a token at a time. A token that completes no character yields ''."""
        answer, sent = self._plan(prompt, tier, options), 0
        for _ in self._run([answer]):
            while sent < len(answer.texts):
                sent += 1
                yield answer.texts[sent - 1] + (answer.tail if sent == len(answer.texts) else "")

    def _plan(self, prompt: Prompt, tier: str | None, options: Mapping[str, Any]) -> Answer:
        if unknown := sorted(options.keys() - OPTIONS.split()):
            raise InvalidRequest(f"Unknown option {unknown[0]}: use {', '.join(OPTIONS.split())}.", unknown[0])
        fields = {**options, "tier": tier}
        if isinstance(bias := options.get("logit_bias"), Mapping):  # JSON's keys are strings; Python's need not be
            fields["logit_bias"] = {str(id): value for id, value in bias.items()}
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InvalidRequest("Give a list of prompts, each of them text, a list of ids or messages.", "prompt")
        given = prompt if isinstance(prompt, str) else list(prompt)
        body: ChatRequest | CompletionRequest
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            body = ChatRequest.read(fields | {"messages": given})
        else:
            body = CompletionRequest.read(fields | {"prompt": [given]})
        return self._planner.plan(body, {}, time.monotonic()).answers[0]

    def _run(self, answers: list[Answer]) -> Generator[None, None, None]:
        """Yields after each step. If it is interrupted, its requests leave the engine with it."""
        waiting, running = answers[::-1], list[Answer]()
        try:
            while waiting or running:
                while waiting and len(running) < self._window:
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
        report, now = self._engine.step(), time.monotonic()
        for token in report.tokens:
            if (answer := self._open.get(token.request)) and answer.add(token, now):
                self._engine.abort(token.request, answered=True)
                self._open.pop(token.request).finish("stop", now)
        for ending in report.endings:
            if answer := self._open.pop(ending.request, None):
                answer.failure = ending.message
                answer.finish(ending.reason, now)
