"""The schemas of OpenAI's responses, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from tierserve.api.openapi import ResponseSchema, Routing


class PromptDetails(ResponseSchema):
    cached_tokens: int


class CompletionDetails(ResponseSchema):
    reasoning_tokens: int


class Usage(ResponseSchema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | None = None


class Choice(ResponseSchema):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    routing: Routing
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    tier_logprobs: dict[str, list[float | None]] | None = None


class CompletionLogprobs(ResponseSchema):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Alternative(ResponseSchema):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(ResponseSchema):
    content: list[ChatToken]


class FunctionCall(ResponseSchema):
    name: str
    arguments: str


class ToolCall(ResponseSchema):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(ResponseSchema):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="The same as reasoning_content.")
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class Generated(ResponseSchema):
    id: str
    created: int
    model: str
    tier: str = Field(description="The tier that wrote the last token; with several choices, the lowest.")
    usage: Usage


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class OutputPart(ResponseSchema):
    model_config = ConfigDict(extra="allow")

    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(ResponseSchema):
    type: Literal["reasoning", "message", "function_call"]
    id: str
    status: Literal["completed", "incomplete"]
    role: Literal["assistant"] | None = None
    content: list[OutputPart] | None = None
    summary: list[Any] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class ResponseUsage(ResponseSchema):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: CompletionDetails
    total_tokens: int


class Response(ResponseSchema):
    """It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    model: str
    output: list[OutputItem]
    usage: ResponseUsage
    tier: str
    routing: Routing
