"""Hands requests to the engine, and its tokens to their answers.

Nothing here waits for a client. Tokens pile up in their answer, which `max_tokens` bounds, and each
response sends them at its own pace: a client that stops reading slows nobody.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tierserve.api.errors import ApiError, as_api_error, refused, retry_in
from tierserve.api.operations.metrics import Metrics, Outcome
from tierserve.engine.protocol import Abort, Submit, SubmitResult, Update
from tierserve.model.lineup import Lineup
from tierserve.scheduling.messages import Ending, EndReason, Quote, Refusal
from tierserve.serving.generation import Generation
from tierserve.text.answer import Answer

STREAMS_PER_TURN = 16  # about half a millisecond of writing
TURN_PAUSE = 0.001  # seconds; it leaves the loop idle for part of the time, however fast the engine is
OUTCOMES: dict[EndReason, Outcome] = {
    "stop": "completed",
    "length": "completed",
    "deadline": "truncated",
    "aborted": "aborted",
    "shed": "shed",
    "error": "error",
}


@dataclass(eq=False)
class Exchange:
    """One HTTP request while it is being answered. Its answers are admitted together, and if one fails, all end."""

    generation: Generation
    request_id: str
    trace_headers: dict[str, str]
    streamed: bool
    admitted: bool = False
    error: ApiError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def answers(self) -> list[Answer]:
        return self.generation.answers

    @property
    def finished(self) -> bool:
        return all(answer.end for answer in self.answers)

    async def wait_for_change(self) -> None:
        await self.changed.wait()
        self.changed.clear()


Observer = Callable[[Exchange, Answer, Outcome], None]


class _StreamWaker:
    """Wakes streams a few in each turn of the event loop, so that new requests and probes get in between.

    A write costs about the same however many tokens it has. When streams wait here for longer than a step, each write
    carries more tokens, and so the loop keeps up with a faster engine.
    """

    def __init__(self) -> None:
        self._due: dict[Exchange, None] = {}  # a queue with no repeats

    def add(self, exchange: Exchange) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._wake)
        self._due[exchange] = None

    def _wake(self) -> None:
        for exchange in list(islice(self._due, STREAMS_PER_TURN)):
            del self._due[exchange]
            exchange.changed.set()
        if self._due:
            asyncio.get_running_loop().call_later(TURN_PAUSE, self._wake)


class Dispatcher:
    def __init__(
        self, send: Callable[[Submit | Abort], None], lineup: Lineup, metrics: Metrics, observers: Sequence[Observer]
    ) -> None:
        self.quotes: list[Quote] = []
        self._send = send
        self._lineup = lineup
        self._metrics = metrics
        self._observers = observers
        self._waker = _StreamWaker()
        self._open: dict[int, tuple[Exchange, Answer]] = {}

    def submit(self, exchange: Exchange) -> None:
        self._open |= {answer.request.id: (exchange, answer) for answer in exchange.answers}
        self._send(Submit([answer.request for answer in exchange.answers]))

    def cancel(self, exchange: Exchange, error: ApiError | None = None) -> None:
        """Ends whatever is still open: with an error for the caller, or with none because the caller has gone."""
        for answer in exchange.answers:
            if not answer.end:
                exchange.error = exchange.error or error
                self._send(Abort(answer.request.id))
                self._finish(exchange, answer, "error" if error else "aborted")

    def fail_all(self, error: ApiError) -> None:
        for exchange in {exchange for exchange, _ in self._open.values()}:
            self.cancel(exchange, error)

    def receive(self, update: Update) -> None:
        """Tokens for an answer that has already ended, at a stop string or a disconnect, are dropped uncounted."""
        now, report, metrics = time.monotonic(), update.report, self._metrics
        metrics.record_update(update)
        self.quotes = update.quotes or self.quotes
        for first, result in update.submit_results:
            if entry := self._open.get(first):
                self._record_admission(entry[0], result)
        for prefill in report.prefills:
            if entry := self._open.get(prefill.request):
                entry[1].begin(prefill)
                metrics.record_prompt(entry[1])
        for token in report.tokens:
            if entry := self._open.get(token.request):
                exchange, answer = entry
                metrics.generated[token.tier].value += 1
                metrics.degraded[token.tier].value += token.degraded
                if answer.add(token, now):
                    self._send(Abort(token.request, answered=True))
                    self._finish(exchange, answer, "stop")
                elif len(answer.ids) == 1:  # budgets are judged on first and last tokens, so those never wait
                    exchange.changed.set()
                elif exchange.streamed:
                    self._waker.add(exchange)
        for ending in report.endings:
            if entry := self._open.get(ending.request):
                self._end(*entry, ending)

    def _record_admission(self, exchange: Exchange, result: SubmitResult) -> None:
        if isinstance(result, Refusal):
            exchange.error = refused(result, self._lineup.tiers[result.tier].name)
            for answer in exchange.answers:
                answer.tier = result.tier
                self._finish(exchange, answer, "aborted", "rejected" if result.cause == "budget" else "queue_full")
        elif isinstance(result, Exception):  # it was never admitted, so no tier's metrics count it
            exchange.error = as_api_error(result)
            for answer in exchange.answers:
                answer.finish("error", time.monotonic())
                del self._open[answer.request.id]
        else:
            exchange.admitted = True
            for answer, admission in zip(exchange.answers, result, strict=True):
                answer.tier, answer.predicted = admission
        exchange.changed.set()

    def _end(self, exchange: Exchange, answer: Answer, ending: Ending) -> None:
        if not answer.ids:
            answer.tier = ending.tier
        self._finish(exchange, answer, ending.reason)
        if error := _failure(exchange, answer, ending):
            exchange.error = error
            self.cancel(exchange)

    def _finish(self, exchange: Exchange, answer: Answer, end: EndReason, outcome: Outcome | None = None) -> None:
        outcome = outcome or OUTCOMES[end]
        del self._open[answer.request.id]
        answer.finish(end, time.monotonic())
        exchange.changed.set()
        self._metrics.record_end(answer, exchange.generation.reason, outcome)
        for observe in self._observers:
            observe(exchange, answer, outcome)


def _failure(exchange: Exchange, answer: Answer, ending: Ending) -> ApiError | None:
    if ending.reason == "shed":
        message = "This background request gave up its place in a full queue. Try again shortly."
        return ApiError(429, message, "shed", headers=retry_in(1))
    if ending.reason != "error":
        return None
    if ending.not_finite:
        return ApiError(500, ending.message, "logits_not_finite")
    if answer.request.sampling.grammar:
        return ApiError(400, ending.message, "grammar_failed", param=exchange.generation.grammar_param)
    return ApiError(500, f"Generation failed: {ending.message}", "generation_failed")
