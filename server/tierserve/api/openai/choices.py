"""What completions and chat have in common. A whole response and a streamed chunk are both a range of tokens."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import orjson
from pydantic import Field

from tierserve.api.errors import ApiError
from tierserve.api.protocol import GenerationBody, Json, ResponseWriter
from tierserve.scheduling.messages import Score
from tierserve.serving import limits
from tierserve.serving.fields import Fields
from tierserve.serving.generation import Generation
from tierserve.serving.input_processor import InputProcessor
from tierserve.text.answer import Answer

Scored = list[tuple[int, Score | None]]  # the first token of a prompt has no score

VERY_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
DONE = b"data: [DONE]\n\n"
# OpenAI's fields for its own accounts, storage and caches.
ACCOUNT_FIELDS = frozenset(
    {"metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"}
)


class StreamOptions(Fields):
    silently_ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(GenerationBody):
    silently_ignored = ACCOUNT_FIELDS

    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=limits.MAX_N)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    echo: bool = False
    return_token_ids: bool = False
    tier_logprobs: bool = Field(False, description="Score each token at the serving tier and at those below it.")


Body = TypeVar("Body", bound=ChoicesBody)


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def finite(logprob: float) -> float:
    return logprob if logprob > VERY_UNLIKELY else VERY_UNLIKELY


class ChoicesWriter(ResponseWriter, Generic[Body]):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: Body, generation: Generation, processor: InputProcessor) -> None:
        super().__init__(generation)
        self.body = body
        self._answers, self._tiers = generation.answers, generation.tier_names
        self._codec = processor.codec
        self._common_fields = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": generation.model,
        }
        self._sent: dict[int, int] = dict.fromkeys(range(len(self._answers)), 0)  # by choice, until its last chunk
        self._streamed = 0
        self._opening_due = False
        scored = self._answers[0].request.top_logprobs is not None
        parsed = self._answers[0].pieces is not None
        self._text_only = not (scored or parsed or body.return_token_ids or body.stream_options.continuous_usage_stats)
        self._chunk_templates: dict[tuple[int, int], tuple[bytes, bytes]] = {}  # by choice and tier

    def whole(self) -> bytes:
        choices = [self._choice(index, 0, len(answer.ids), True) for index, answer in enumerate(self._answers)]
        return orjson.dumps(self._summary(choices))

    @property
    def estimated_bytes(self) -> int:
        request = self._answers[0].request
        per_token = 1 if request.top_logprobs is None else 8 * (request.top_logprobs + 1)
        echoed = sum(len(answer.prompt.ids) for answer in self._answers) if self.body.echo else 0
        return per_token * (echoed + sum(len(answer.ids) for answer in self._answers))

    @property
    def sent_all(self) -> bool:
        return not self._sent

    def chunks(self, most: int) -> list[bytes]:
        """One event for each token that has not been sent, up to about `most` of them."""
        events = self._opening() if self._opening_due else []
        for index, start in list(self._sent.items()):
            answer = self._answers[index]
            known = len(answer.ids)
            self._sent[index] = stop = min(known, start + max(most - len(events), 1))
            last = answer.end is not None and stop == known
            for position in range(start, stop):
                closing = last and position + 1 == stop
                if self._text_only and position and not closing:
                    events.append(self._text_chunk(index, answer.tiers[position], answer.texts[position]))
                else:
                    events.append(self._chunk(index, position, position + 1, closing))
            if last:
                del self._sent[index]
                if start == stop:
                    events.append(self._chunk(index, start, stop, True))
            if len(events) >= most:
                break
        return events

    def ending(self) -> bytes:
        return event(self._summary([])) + DONE if self.body.stream_options.include_usage else DONE

    def failure(self, error: ApiError) -> bytes:
        return event({"error": error.fields}) + DONE

    def _opening(self) -> list[bytes]:
        """Events that go before the first token. It is called for as long as `_opening_due` is set."""
        return []

    def _summary(self, choices: list[Json]) -> Json:
        return {**self._common_fields, "tier": self.generation.tier, "choices": choices, "usage": self._usage()}

    def _chunk(self, index: int, start: int, stop: int, last: bool) -> bytes:
        answer = self._answers[index]
        self._streamed += stop - start
        tier = answer.tiers[start] if stop > start else answer.tier
        return self._event(tier, self._choice(index, start, stop, last))

    def _text_chunk(self, index: int, tier: int, text: str) -> bytes:
        """A fast path for `_chunk` in the middle of a stream of text alone, where events differ only in their text."""
        if (index, tier) not in self._chunk_templates:
            before, _, after = self._event(tier, self._choice(index, 1, 1, False)).rpartition(b'""')
            self._chunk_templates[index, tier] = before, after
        return orjson.dumps(text).join(self._chunk_templates[index, tier])

    def _event(self, tier: int, choice: Json) -> bytes:
        options = self.body.stream_options
        chunk = {**self._common_fields, "tier": self._tiers[tier], "choices": [choice]}
        if options.include_usage:
            chunk["usage"] = self._usage(self._streamed) if options.continuous_usage_stats else None
        return event(chunk)

    def _usage(self, so_far: int | None = None) -> Json:
        prompt, cached, written, reasoning = self.generation.usage
        written = written if so_far is None else so_far
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self._answers[0].request.thinking:
            usage["completion_tokens_details"] = {"reasoning_tokens": min(reasoning, written)}
        return usage

    def _choice(self, index: int, start: int, stop: int, last: bool) -> Json:
        answer = self._answers[index]
        choice = self._content(answer, start, stop, last)
        choice["index"] = index
        choice["finish_reason"] = answer.finish_reason if last else None
        if self.body.return_token_ids:
            choice["token_ids"] = answer.ids[start:stop]
            if start == 0:
                choice["prompt_token_ids"] = answer.prompt.ids
        if self.body.tier_logprobs:
            choice["tier_logprobs"] = self._tier_logprobs(answer, self._scored(answer, start, stop))
        if last:
            choice["routing"] = self.generation.routing(answer)
        return choice

    def _scored(self, answer: Answer, start: int, stop: int) -> Scored:
        scored: Scored = list(zip(answer.ids[start:stop], answer.scores[start:stop], strict=True))
        if not (self.body.echo and start == 0):
            return scored
        ids = answer.prompt.ids
        # A request that is cut at its deadline may have had no prefill.
        scores: Sequence[Score | None] = [None, *answer.prefill.scores] if answer.prefill else [None] * len(ids)
        return [*zip(ids, scores, strict=True), *scored]

    def _tier_logprobs(self, answer: Answer, scored: Scored) -> Json:
        """A tier has null for the tokens that were written while the request was below it."""
        rows = [score.by_tier if score else () for _, score in scored]
        count = max(map(len, rows), default=0) or answer.tier + 1
        return {
            self._tiers[tier]: [finite(row[tier]) if tier < len(row) else None for row in rows] for tier in range(count)
        }

    @abstractmethod
    def _content(self, answer: Answer, start: int, stop: int, last: bool) -> Json:
        """A choice's text and its log-probabilities."""
