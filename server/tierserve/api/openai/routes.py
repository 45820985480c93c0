"""The routes of OpenAI's generation APIs."""

from fastapi import APIRouter, Request, Response

from tierserve.api.handling import generate
from tierserve.api.openai import shapes
from tierserve.api.openai.chat import ChatRequest, ChatWire
from tierserve.api.openai.completions import CompletionRequest, CompletionWire
from tierserve.api.openai.responses_request import ResponsesRequest
from tierserve.api.openai.responses_wire import ResponsesWire
from tierserve.api.openapi import operation

router = APIRouter(tags=["OpenAI"])
BODIES = (CompletionRequest, ChatRequest, ResponsesRequest)


@router.post("/v1/completions", **operation(shapes.Completion, CompletionRequest, streams=True))
async def completions(request: Request) -> Response:
    """Continues a prompt, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, CompletionRequest, CompletionWire)


@router.post("/v1/chat/completions", **operation(shapes.ChatCompletion, ChatRequest, streams=True))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, ChatRequest, ChatWire)


@router.post("/v1/responses", **operation(shapes.Response, ResponsesRequest, streams=True))
async def responses(request: Request) -> Response:
    """The Responses API, with nothing stored: each request carries the whole conversation."""
    return await generate(request, ResponsesRequest, ResponsesWire)
