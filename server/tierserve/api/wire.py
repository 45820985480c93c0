"""Answers in OpenAI's formats. A whole response and a streamed chunk are the same thing: a range of tokens."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson

from tierserve.api.planner import Plan, Planner
from tierserve.api.schemas import ChatRequest, CompletionRequest
from tierserve.scheduling.messages import Score
from tierserve.text.answer import Answer
from tierserve.text.stream import Characters

Json = dict[str, Any]
Scored = list[tuple[int, Score | None]]  # the first token of a prompt has no score

VERY_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def _finite(logprob: float) -> float:
    return logprob if logprob > VERY_UNLIKELY else VERY_UNLIKELY


class Wire(ABC):
    """Renders one request's answers."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: CompletionRequest | ChatRequest, plan: Plan, planner: Planner) -> None:
        self.body = body
        self._answers, self._reason = plan
        self._codec = planner.codec
        self._tiers = [tier.name for tier in planner.model.lineup.tiers]
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": body.model or planner.offer.name,
        }
        self._sent: dict[int, int] = dict.fromkeys(range(len(plan.answers)), 0)  # by choice, until its last chunk
        self._streamed = 0
        scored = plan.answers[0].request.top_logprobs is not None
        self._plain = not (scored or body.return_token_ids or body.stream_options.continuous_usage_stats)
        self._frames: dict[tuple[int, int], tuple[bytes, bytes]] = {}  # by choice and tier

    def whole(self) -> bytes:
        choices = [self._choice(index, 0, len(answer.ids), True) for index, answer in enumerate(self._answers)]
        return orjson.dumps(self._summary(choices))

    @property
    def weight(self) -> int:
        """Roughly the bytes that a whole response spends on its tokens, which is what makes it slow to render."""
        request = self._answers[0].request
        per_token = 1 if request.top_logprobs is None else 8 * (request.top_logprobs + 1)
        echoed = sum(len(answer.prompt.ids) for answer in self._answers) if self.body.echo else 0
        return per_token * (echoed + sum(len(answer.ids) for answer in self._answers))

    @property
    def sent_all(self) -> bool:
        return not self._sent

    def chunks(self, most: int) -> list[bytes]:
        """One event for each token that has not been sent, up to about `most` of them."""
        events: list[bytes] = []
        for index, start in list(self._sent.items()):
            answer = self._answers[index]
            known = len(answer.ids)
            self._sent[index] = stop = min(known, start + most - len(events))
            last = answer.end is not None and stop == known
            for position in range(start, stop):
                closing = last and position + 1 == stop
                if self._plain and position and not closing:
                    events.append(self._framed(index, answer.tiers[position], answer.texts[position]))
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

    def _summary(self, choices: list[Json]) -> Json:
        tier = self._tiers[min(answer.tier for answer in self._answers)]
        written = sum(len(answer.ids) for answer in self._answers)
        return {**self._head, "tier": tier, "choices": choices, "usage": self._usage(written)}

    def _chunk(self, index: int, start: int, stop: int, last: bool) -> bytes:
        answer = self._answers[index]
        self._streamed += stop - start
        tier = answer.tiers[start] if stop > start else answer.tier
        return self._event(tier, self._choice(index, start, stop, last))

    def _framed(self, index: int, tier: int, text: str) -> bytes:
        """What `_chunk` gives in the middle of a plain stream, where events differ only in their text."""
        if (index, tier) not in self._frames:
            before, _, after = self._event(tier, self._choice(index, 1, 1, False)).rpartition(b'""')
            self._frames[index, tier] = before, after
        return orjson.dumps(text).join(self._frames[index, tier])

    def _event(self, tier: int, choice: Json) -> bytes:
        options = self.body.stream_options
        chunk = {**self._head, "tier": self._tiers[tier], "choices": [choice]}
        if options.include_usage:
            chunk["usage"] = self._usage(self._streamed) if options.continuous_usage_stats else None
        return event(chunk)

    def _usage(self, written: int) -> Json:
        prompt, cached = map(sum, zip(*(answer.usage for answer in self._answers), strict=True))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _choice(self, index: int, start: int, stop: int, last: bool) -> Json:
        answer = self._answers[index]
        text = "".join(answer.texts[start:stop]) + (answer.tail if last else "")
        choice = self._content(answer, text, start, stop)
        choice["index"] = index
        choice["finish_reason"] = answer.finish_reason if last else None
        if self.body.return_token_ids:
            choice["token_ids"] = answer.ids[start:stop]
            if start == 0:
                choice["prompt_token_ids"] = answer.prompt.ids
        if self.body.tier_logprobs:
            choice["tier_logprobs"] = self._tier_logprobs(answer, self._scored(answer, start, stop))
        if last:
            choice["routing"] = {
                "reason": self._reason,
                "predicted_ms": round(answer.predicted * 1000, 1),
                "elapsed_ms": round(answer.elapsed * 1000, 1),
                "budget_met": answer.budget_met,
                "segments": [{"tier": self._tiers[tier], "tokens": count} for tier, count in answer.segments],
            }
        return choice

    def _scored(self, answer: Answer, start: int, stop: int) -> Scored:
        scored: Scored = list(zip(answer.ids[start:stop], answer.scores[start:stop], strict=True))
        if not (self.body.echo and start == 0):
            return scored
        ids = answer.prompt.ids
        # A request that is cut at its deadline may never have been read.
        scores: Sequence[Score | None] = [None, *answer.prefill.scores] if answer.prefill else [None] * len(ids)
        return [*zip(ids, scores, strict=True), *scored]

    def _tier_logprobs(self, answer: Answer, scored: Scored) -> Json:
        """A tier has null for the tokens that were written while the request was below it."""
        rows = [score.by_tier if score else () for _, score in scored]
        count = max(map(len, rows), default=0) or answer.tier + 1
        return {
            self._tiers[tier]: [_finite(row[tier]) if tier < len(row) else None for row in rows]
            for tier in range(count)
        }

    @abstractmethod
    def _content(self, answer: Answer, text: str, start: int, stop: int) -> Json:
        """A choice's text and its log-probabilities."""


class CompletionWire(Wire):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest | ChatRequest, plan: Plan, planner: Planner) -> None:
        super().__init__(body, plan, planner)
        self._echo_lengths: dict[int, int] = {}

    def _content(self, answer: Answer, text: str, start: int, stop: int) -> Json:
        offsets: list[int] = []
        if self.body.echo and start == 0:
            echo, offsets = self._echo(answer)
            text, self._echo_lengths[answer.request.id] = echo + text, len(echo)
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        scored, shift = self._scored(answer, start, stop), self._echo_lengths.get(answer.request.id, 0)
        logprobs = {
            "tokens": [self._codec.name(id) for id, _ in scored],
            "token_logprobs": [score and _finite(score.logprob) for _, score in scored],
            "top_logprobs": [score and self._top(id, score) for id, score in scored],
            "text_offset": offsets + [shift + offset for offset in answer.offsets[start:stop]],
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, answer: Answer) -> tuple[str, list[int]]:
        characters = Characters()
        pieces = [characters.push(self._codec.spellings[id]) for id in answer.prompt.ids]
        spelt = "".join(text for text, _ in pieces) + characters.rest()
        text = spelt if answer.prompt.text is None else answer.prompt.text
        added = len(spelt) - len(text)  # a start token or a space that the tokenizer put in front
        return text, [max(offset - added, 0) for _, offset in pieces]

    def _top(self, id: int, score: Score) -> dict[str, float]:
        """Of tokens that decode to the same text, the best keeps the key."""
        top: dict[str, float] = {}
        for other, logprob in (*score.top, (id, score.logprob)):
            top.setdefault(self._codec.name(other), _finite(logprob))
        return top


class ChatWire(Wire):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, answer: Answer, text: str, start: int, stop: int) -> Json:
        # The role goes with the first token: load generators would time a chunk of its own as a token.
        message = {"content": text} if start else {"role": "assistant", "content": text}
        logprobs = None
        if self.body.logprobs:
            content = [
                self._entry(id, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
                for id, score in self._scored(answer, start, stop)
                if score
            ]
            logprobs = {"content": content}
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, id: int, logprob: float) -> Json:
        return {"token": self._codec.name(id), "logprob": _finite(logprob), "bytes": list(self._codec.spellings[id])}
