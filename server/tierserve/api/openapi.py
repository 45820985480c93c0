"""The OpenAPI document. Routes read and write JSON themselves, so their schemas are declared only for this."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from tierserve.scheduling.messages import CutReason
from tierserve.serving.fields import Fields
from tierserve.serving.tiers import RoutingReason

REFERENCE = "#/components/schemas/{model}"


class ResponseSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class ErrorFields(ResponseSchema):
    message: str
    type: str
    param: str | None
    code: str | None
    needed_ms: int | None = Field(None, description="With budget_unmeetable: the time that the request would take.")


class Error(ResponseSchema):
    error: ErrorFields


class Segment(ResponseSchema):
    tier: str
    tokens: int


class Routing(ResponseSchema):
    reason: RoutingReason
    predicted_ms: float = Field(description="The forecast at admission.")
    elapsed_ms: float
    budget_met: bool | None
    segments: list[Segment]
    thinking_cut: CutReason | None = Field(None, description="Why the server closed the thinking, if it did.")


def operation(
    reply: type[ResponseSchema],
    body: type[Fields] | None = None,
    *,
    streams: bool = False,
    error: type[ResponseSchema] = Error,
) -> dict[str, Any]:
    """The arguments for a route's decorator that describe its request and its responses."""
    responses: dict[int | str, Any] = {
        200: {"model": reply, "content": {"text/event-stream": {}} if streams else {}},
        "4XX": {"model": error, "description": "Bad input, a missing key, a full queue or a rejected budget"},
        503: {"model": error, "description": "Loading, draining, or the engine has failed"},
    }
    if body is None:
        return {"responses": responses}
    content = {"application/json": {"schema": {"$ref": REFERENCE.format(model=body.__name__)}}}
    return {"responses": responses, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def describe(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    _, schemas = models_json_schema([(body, "validation") for body in app.state.bodies], ref_template=REFERENCE)
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["security"] = [{}, {"key": []}, {"x-api-key": []}]
    return document
