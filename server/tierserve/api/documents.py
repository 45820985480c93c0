"""The OpenAPI document. Routes read and write JSON themselves, so their shapes are declared here."""

from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from tierserve.api.schemas import Body, ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from tierserve.api.terms import Reason

REFERENCE = "#/components/schemas/{model}"


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class ErrorFields(Shape):
    message: str
    type: str
    param: str | None
    code: str | None
    needed_ms: int | None = Field(None, description="With budget_unmeetable: the time that the request would take.")


class Error(Shape):
    error: ErrorFields


class Segment(Shape):
    tier: str
    tokens: int


class Routing(Shape):
    reason: Reason
    predicted_ms: float = Field(description="The forecast at admission.")
    elapsed_ms: float
    budget_met: bool | None
    segments: list[Segment]


class PromptDetails(Shape):
    cached_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choice(Shape):
    index: int
    finish_reason: Literal["stop", "length"]
    routing: Routing
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    tier_logprobs: dict[str, list[float | None]] | None = None


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Alternative(Shape):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Shape):
    content: list[ChatToken]


class AssistantMessage(Shape):
    role: Literal["assistant"]
    content: str


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class Generated(Shape):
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


class ModelCard(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Shape):
    object: Literal["list"]
    data: list[ModelCard]


class TierCard(Shape):
    name: str
    model: str
    dtype: str
    parameters: int
    loss: float | None
    ttft_ms: float
    tpot_ms: float


class TierList(Shape):
    backend: str
    dtype: str
    tiers: list[TierCard]


class Status(Shape):
    status: str


class Tokens(Shape):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Text(Shape):
    prompt: str


class TokenizerInfo(Shape):
    eos_token: str | None
    bos_token: str | None
    chat_template: str
    model_max_length: int
    vocab_size: int


def operation(reply: type[Shape], body: type[Body] | None = None, *, streams: bool = False) -> dict[str, Any]:
    """The arguments with which a route describes itself."""
    responses: dict[int | str, Any] = {
        200: {"model": reply, "content": {"text/event-stream": {}} if streams else {}},
        "4XX": {"model": Error, "description": "Bad input, a missing key, a full queue or a rejected budget"},
        503: {"model": Error, "description": "Loading, draining, or the engine has failed"},
    }
    if body is None:
        return {"responses": responses}
    content = {"application/json": {"schema": {"$ref": REFERENCE.format(model=body.__name__)}}}
    return {"responses": responses, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def describe(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    bodies = (CompletionRequest, ChatRequest, TokenizeRequest, DetokenizeRequest)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=REFERENCE)
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]
    return document
