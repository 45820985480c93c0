"""The schemas of these routes' responses, for the OpenAPI document."""

from typing import Literal

from tierserve.api.openapi import ResponseSchema


class ModelCard(ResponseSchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]


class ModelList(ResponseSchema):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: bool
    first_id: str
    last_id: str


class TierCard(ResponseSchema):
    name: str
    model: str
    dtype: str
    parameters: int
    loss: float | None
    ttft_ms: float
    tpot_ms: float


class TierList(ResponseSchema):
    backend: str
    dtype: str
    tiers: list[TierCard]


class Status(ResponseSchema):
    status: str


class Tokens(ResponseSchema):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Text(ResponseSchema):
    prompt: str


class TokenizerInfo(ResponseSchema):
    eos_token: str | None
    bos_token: str | None
    chat_template: str
    model_max_length: int
    vocab_size: int
