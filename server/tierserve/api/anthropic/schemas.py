"""The schemas of Anthropic's responses, for the OpenAPI document."""

from typing import Any, Literal

from tierserve.api.openapi import ErrorFields, ResponseSchema, Routing


class MessagesErrorFields(ErrorFields):
    details: dict[str, str] | None = None


class MessagesError(ResponseSchema):
    type: Literal["error"]
    error: MessagesErrorFields
    request_id: str


class ContentBlock(ResponseSchema):
    type: Literal["thinking", "text", "tool_use"]
    thinking: str | None = None
    signature: str | None = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class MessageUsage(ResponseSchema):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]


class MessageResponse(ResponseSchema):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]
    stop_sequence: str | None
    usage: MessageUsage
    tier: str
    routing: Routing


class TokenCount(ResponseSchema):
    input_tokens: int
