"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from tierserve.api.anthropic.errors import PATH
from tierserve.api.anthropic.request import CountTokensRequest, MessagesRequest
from tierserve.api.anthropic.schemas import MessageResponse, MessagesError, TokenCount
from tierserve.api.anthropic.writer import MessagesWriter
from tierserve.api.handling import answer_without_engine, generate
from tierserve.api.http.limits import MAX_TOKENIZE_LENGTH
from tierserve.api.openapi import operation
from tierserve.api.protocol import Json
from tierserve.serving.input_processor import InputProcessor

router = APIRouter(tags=["Anthropic"])
BODIES = (MessagesRequest, CountTokensRequest)


@router.post(PATH, **operation(MessageResponse, MessagesRequest, streams=True, error=MessagesError))
async def messages(request: Request) -> Response:
    """Answers a conversation, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, MessagesRequest, MessagesWriter)


@router.post(f"{PATH}/count_tokens", **operation(TokenCount, CountTokensRequest, error=MessagesError))
async def count_tokens(request: Request) -> Response:
    """The tokens of the prompt that a request would have, even if they exceed the context."""
    return await answer_without_engine(request, CountTokensRequest, _count)


def _count(processor: InputProcessor, body: CountTokensRequest) -> Json:
    processor.served.tier_suffix(body.model)
    conversation = body.conversation()
    conversation.check_length(MAX_TOKENIZE_LENGTH)
    return {"input_tokens": max(len(processor.prompter.encode(conversation).ids), 1)}
