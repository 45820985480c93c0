"""The routes of OpenAI's generation APIs."""

from fastapi import APIRouter, Request, Response

from tierserve.api.handling import generate
from tierserve.api.openai import schemas
from tierserve.api.openai.chat import ChatRequest, ChatWriter
from tierserve.api.openai.completions import CompletionRequest, CompletionWriter
from tierserve.api.openai.responses_request import ResponsesRequest
from tierserve.api.openai.responses_writer import ResponsesWriter
from tierserve.api.openapi import operation

router = APIRouter(tags=["OpenAI"])
BODIES = (CompletionRequest, ChatRequest, ResponsesRequest)


@router.post("/v1/completions", **operation(schemas.Completion, CompletionRequest, streams=True))
async def completions(request: Request) -> Response:
    """Continues a prompt, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, CompletionRequest, CompletionWriter)


@router.post("/v1/chat/completions", **operation(schemas.ChatCompletion, ChatRequest, streams=True))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, ChatRequest, ChatWriter)


@router.post("/v1/responses", **operation(schemas.Response, ResponsesRequest, streams=True))
async def responses(request: Request) -> Response:
    """The Responses API, with nothing stored: each request carries the whole conversation."""
    return await generate(request, ResponsesRequest, ResponsesWriter)
