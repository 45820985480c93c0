"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from tierserve.api.anthropic.errors import PATH
from tierserve.api.anthropic.request import CountTokensRequest, MessagesRequest
from tierserve.api.anthropic.shapes import MessageResponse, MessagesError, TokenCount
from tierserve.api.anthropic.wire import MessagesWire
from tierserve.api.handling import generate, look_up
from tierserve.api.limits import MAX_TOKENIZE_LENGTH
from tierserve.api.openapi import operation
from tierserve.api.protocol import Json
from tierserve.serving.planner import Planner

router = APIRouter(tags=["Anthropic"])
BODIES = (MessagesRequest, CountTokensRequest)


@router.post(PATH, **operation(MessageResponse, MessagesRequest, streams=True, error=MessagesError))
async def messages(request: Request) -> Response:
    """Answers a conversation, at a named tier or at the highest that keeps a latency budget."""
    return await generate(request, MessagesRequest, MessagesWire)


@router.post(f"{PATH}/count_tokens", **operation(TokenCount, CountTokensRequest, error=MessagesError))
async def count_tokens(request: Request) -> Response:
    """The tokens of the prompt that a request would have, even if they exceed the context."""
    return await look_up(request, CountTokensRequest, _count)


def _count(planner: Planner, body: CountTokensRequest) -> Json:
    planner.served.tier_in(body.model)
    conversation = body.conversation()
    conversation.check_length(MAX_TOKENIZE_LENGTH)
    return {"input_tokens": max(len(planner.prompter.encode(conversation).ids), 1)}
