"""The tokenizer's routes, in vLLM's shapes, which lm-evaluation-harness expects."""

from collections.abc import Callable
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from tierserve.api.body import parse_json
from tierserve.api.documents import Text, TokenizerInfo, Tokens, operation
from tierserve.api.limits import MAX_TOKENIZE_LENGTH
from tierserve.api.planner import Planner
from tierserve.api.schemas import DetokenizeRequest, TokenizeRequest
from tierserve.api.service import service_of
from tierserve.errors import InvalidRequest
from tierserve.text.prompt import check_ids

router = APIRouter(tags=["Tokenizer"])


@router.post("/tokenize", **operation(Tokens, TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """The ids of a prompt, or of messages in the chat template."""
    return await _answer(request, _tokenize)


@router.post("/detokenize", **operation(Text, DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """The text of some ids, special tokens included."""
    return await _answer(request, _detokenize)


@router.get("/tokenizer_info", **operation(TokenizerInfo))
async def tokenizer_info(request: Request) -> Response:
    planner = service_of(request).running().planner
    vocabulary = planner.model.vocabulary
    return JSONResponse(
        {
            "eos_token": vocabulary.eos_token or next(map(planner.codec.name, vocabulary.eos_ids), None),
            "bos_token": vocabulary.bos_token,
            "chat_template": planner.template.source,
            "model_max_length": planner.model.lineup.seq_len,
            "vocab_size": vocabulary.size,
        }
    )


async def _answer(request: Request, handle: Callable[[Planner, object], dict[str, Any]]) -> Response:
    service = service_of(request)
    raw = await service.bodies.read(request)
    planner = service.running().planner
    reply = await service.lanes.run(len(raw), lambda: orjson.dumps(handle(planner, parse_json(raw))))
    return Response(reply, media_type="application/json")


def _tokenize(planner: Planner, data: object) -> dict[str, Any]:
    body = TokenizeRequest.read(data)
    planner.offer.tier_in(body.model)
    if body.messages is not None and body.prompt is None:
        messages = [message.plain() for message in body.messages]
        text = planner.template.render(messages, {}, reply=body.add_generation_prompt)
    elif body.prompt is not None and body.messages is None:
        text = body.prompt
    else:
        raise InvalidRequest("Give either prompt or messages.", "prompt")
    if len(text) > MAX_TOKENIZE_LENGTH:
        raise InvalidRequest(f"The prompt has {len(text)} characters; the limit is {MAX_TOKENIZE_LENGTH}.", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids = planner.codec.encode(text, special=special)
    names = list(map(planner.model.vocabulary.tokenizer.id_to_token, ids)) if body.return_token_strs else None
    return {"tokens": ids, "count": len(ids), "max_model_len": planner.model.lineup.seq_len, "token_strs": names}


def _detokenize(planner: Planner, data: object) -> dict[str, Any]:
    body = DetokenizeRequest.read(data)
    planner.offer.tier_in(body.model)
    check_ids(body.tokens, planner.model.lineup.vocab_size, "tokens")
    return {"prompt": planner.codec.decode(body.tokens)}
