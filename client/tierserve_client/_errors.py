"""The exceptions, grouped by what a caller would do about them.

TierserveError
├── ConnectionFailed
│   └── TimedOut
└── ResponseError
    ├── InvalidRequest
    ├── Unauthorized
    └── Overloaded
        └── BudgetRejected
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx


class TierserveError(Exception):
    """Any failure of a call."""


class ConnectionFailed(TierserveError):
    """The server could not be reached, or went away before it finished."""


class TimedOut(ConnectionFailed):
    """The server was silent for longer than the client's `timeout`."""


class ResponseError(TierserveError):
    """The server answered with an error. A fault in the server is raised as this class, not a subclass."""

    def __init__(self, message: str, status: int = 0, body: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = body or {}  # the server's `error` object
        self.param: str | None = self.body.get("param")  # the field at fault
        self.code: str | None = self.body.get("code")
        self.request_id: str | None = None
        self.retry_after: float | None = None  # seconds
        self.retryable = False


class InvalidRequest(ResponseError):
    """The request must change before it can succeed."""


class Unauthorized(ResponseError):
    """The API key is missing or wrong."""


class Overloaded(ResponseError):
    """The server has no room now: its queue is full, or it is starting or stopping."""


class BudgetRejected(Overloaded):
    """With `on_budget_miss="reject"`: no tier within the bounds could keep the budget."""

    @property
    def needed_ms(self) -> float:
        """How long the request would have taken."""
        return float(self.body["needed_ms"])


def response_error(response: httpx.Response, body: Mapping[str, Any] | None = None) -> ResponseError:
    """The exception for a response that has been read, or for the `error` object of an event in its stream."""
    status = response.status_code
    if body is None:
        with suppress(ValueError, KeyError, TypeError):  # a proxy's error page has no such object
            body = dict(response.json()["error"])
    body = body or {}
    kind = ResponseError
    if status in (401, 403):
        kind = Unauthorized
    elif status in (429, 503) or body.get("code") == "shed":  # which can also end a stream
        kind = BudgetRejected if body.get("code") == "budget_unmeetable" else Overloaded
    elif response.is_client_error and status != 408:
        kind = InvalidRequest
    error = kind(body.get("message") or f"{response.url} answered {status} {response.reason_phrase}.", status, body)
    error.request_id = response.headers.get("x-request-id")
    error.retry_after = _retry_after(response.headers)
    error.retryable = status in (408, 429, 502, 503, 504) and response.headers.get("x-should-retry") != "false"
    return error


def _retry_after(headers: httpx.Headers) -> float | None:
    for read in (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := read()):  # type: ignore[no-untyped-call]
                return max(0.0, float(seconds))
    return None


@contextmanager
def connection_errors(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise ConnectionFailed(f"Cannot reach {url} ({error}). Is `tierserve serve` running there?") from error
    except httpx.TimeoutException as error:
        raise TimedOut(f"{url} did not answer in time. Raise the client's `timeout`, or set a budget.") from error
    except httpx.RequestError as error:
        raise ConnectionFailed(f"The connection to {url} broke ({error}).") from error
    except httpx.StreamClosed:
        raise TierserveError("The stream is closed. Read it inside its `with` block.") from None


@contextmanager
def reply_errors(response: httpx.Response) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ResponseError(f"The reply from {response.url} is not tierserve's.", response.status_code) from error
