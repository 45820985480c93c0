"""Errors in Anthropic's shape."""

from typing import Any

from tierserve.api.errors import ApiError

PATH = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_fields(error: ApiError) -> dict[str, Any]:
    """`param`, `code` and `needed_ms` are kept beside Anthropic's two fields."""
    fields = error.fields | {"type": _TYPES.get(error.status, "invalid_request_error")}
    if fields["code"] == "context_length_exceeded":  # Anthropic's clients shorten their history on these words
        fields["message"] = f"The prompt is too long. {fields['message']}"
    if fields["param"] == "thread":  # on this code, the SDK's tool runner sends the whole conversation instead
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return fields
