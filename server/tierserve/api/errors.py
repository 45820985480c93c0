"""Errors, with the fields of OpenAI's shape and the headers that tell a client whether and when to try again."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from tierserve.errors import ContextLengthExceeded, InvalidRequest, TierserveError, UnknownModel
from tierserve.scheduling.messages import Refusal

log = logging.getLogger("tierserve.api")

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(TierserveError):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        **details: float,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        kind = _TYPES.get(status, "invalid_request_error")
        self.fields: dict[str, Any] = {"message": message, "type": kind, "param": param, "code": code, **details}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnknownModel):
        return ApiError(404, str(error), "model_not_found", param=error.param)
    if isinstance(error, InvalidRequest):
        code = "context_length_exceeded" if isinstance(error, ContextLengthExceeded) else None
        return ApiError(400, str(error), code, param=error.param)
    log.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.", "internal_error")


def retry_in(seconds: float | None) -> dict[str, str]:
    if seconds is None:
        return {"x-should-retry": "false"}
    return {"retry-after": str(max(math.ceil(seconds), 1)), "retry-after-ms": str(max(math.ceil(seconds * 1000), 1))}


def unavailable(message: str, code: str) -> ApiError:
    return ApiError(503, message, code, headers={"retry-after": "1"})


def refused(refusal: Refusal, tier: str) -> ApiError:
    headers = retry_in(refusal.retry_after)
    if refusal.cause == "queue_full":
        return ApiError(429, "The queue is full. Try again shortly.", "queue_full", headers=headers)
    needed = math.ceil(refusal.needed * 1000)
    advice = "Raise the budget or lower max_tokens" + (", or try again shortly." if refusal.retry_after else ".")
    message = f"The budget cannot be met: this request would take about {needed} ms at tier {tier}. {advice}"
    return ApiError(429, message, "budget_unmeetable", headers=headers, needed_ms=needed)
