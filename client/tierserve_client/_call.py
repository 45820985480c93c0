"""One call over all its attempts: what to send, and whether to try again. It does no I/O, so both clients share it."""

import random
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import httpx

from tierserve_client._errors import ResponseError, TierserveError, TimedOut, reply_errors
from tierserve_client._options import Messages, Options, Prompt, request_body
from tierserve_client._results import Completion, Json, Tier, parse_completion, parse_tiers

T = TypeVar("T")

# These run from the first attempt. The per-token budget starts at the first token, so waiting does not spend it.
_DEADLINES = ("latency_budget_ms", "ttft_budget_ms")
_FIRST_PAUSE = 0.1  # seconds, when the server names none; it doubles each time
_LONGEST_PAUSE = 60.0  # a longer wait is for the caller to decide on


class Call(Generic[T]):
    def __init__(self, path: str, body: dict[str, Any] | None, parse: Callable[[Json], T]) -> None:
        self._path, self._body, self._parse = path, body, parse
        self._began = 0.0
        self._retries = 0

    def streamed(self) -> "Call[T]":
        body = {**(self._body or {}), "stream": True, "stream_options": {"include_usage": True}}
        return Call(self._path, body, self._parse)

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        """The next attempt, with what is left of the budgets."""
        if not self._retries:
            self._began = time.monotonic()
        if self._body is None:
            return http.build_request("GET", self._path)
        # A pause that overran may have used up a budget, and the server refuses a budget of zero.
        left = {name: max(ms, 1.0) for name, ms in self._left_ms().items()} if self._retries else {}
        return http.build_request("POST", self._path, json=self._body | left)

    def pause_after(self, error: TierserveError, max_retries: int) -> float:
        """The seconds to wait before the next attempt. Raises `error` if there should be none."""
        pause = min(_FIRST_PAUSE * 2 ** min(self._retries, 10), 5.0) * random.uniform(0.75, 1.25)
        retryable = not isinstance(error, TimedOut)
        if isinstance(error, ResponseError):
            retryable = error.retryable
            pause = pause if error.retry_after is None else error.retry_after
        if not retryable or self._retries >= max_retries:
            raise error
        if pause > _LONGEST_PAUSE or any(ms <= 1000 * pause for ms in self._left_ms().values()):
            raise error
        self._retries += 1
        return pause

    def result(self, response: httpx.Response) -> T:
        with reply_errors(response):
            return self._parse(response.json())

    def _left_ms(self) -> dict[str, float]:
        spent = 1000 * (time.monotonic() - self._began)
        return {name: value - spent for name, value in (self._body or {}).items() if name in _DEADLINES}


def completion(prompt: Prompt | None, options: Options) -> Call[Completion]:
    return Call("v1/completions", request_body(options, prompt=prompt), parse_completion)


def chat(messages: Messages, options: Options) -> Call[Completion]:
    return Call("v1/chat/completions", request_body(options, messages=messages), parse_completion)


def tiers() -> Call[list[Tier]]:
    return Call("v1/tiers", None, parse_tiers)
