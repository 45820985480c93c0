"""The tokenizer's routes, in vLLM's format, which lm-evaluation-harness expects."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from tierserve.api.handling import answer_without_engine
from tierserve.api.http.limits import MAX_TOKENIZE_LENGTH
from tierserve.api.openapi import operation
from tierserve.api.operations.schemas import Text, TokenizerInfo, Tokens
from tierserve.api.protocol import Json
from tierserve.api.service import service_of
from tierserve.errors import InvalidRequest
from tierserve.serving.conversation import Conversation, Messages
from tierserve.serving.fields import Fields, Ids, Name
from tierserve.serving.input_processor import InputProcessor
from tierserve.text.prompt import check_ids


class TokenizeRequest(Conversation):
    model: Name | None = None
    prompt: str | None = None
    messages: Messages = Field(default_factory=list)
    add_special_tokens: bool | None = Field(None, description="By default, true for a prompt and false for messages.")
    return_token_strs: bool = False


class DetokenizeRequest(Fields):
    model: Name | None = None
    tokens: Ids = Field(max_length=MAX_TOKENIZE_LENGTH)


router = APIRouter(tags=["Tokenizer"])
BODIES = (TokenizeRequest, DetokenizeRequest)


@router.post("/tokenize", **operation(Tokens, TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """The ids of a prompt, or of messages in the chat template."""
    return await answer_without_engine(request, TokenizeRequest, _tokenize)


@router.post("/detokenize", **operation(Text, DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """The text of some ids, special tokens included."""
    return await answer_without_engine(request, DetokenizeRequest, _detokenize)


@router.get("/tokenizer_info", **operation(TokenizerInfo))
async def tokenizer_info(request: Request) -> Response:
    processor = service_of(request).require_loaded().processor
    vocabulary = processor.model.vocabulary
    return JSONResponse(
        {
            "eos_token": vocabulary.eos_token or next(map(processor.codec.name, vocabulary.eos_ids), None),
            "bos_token": vocabulary.bos_token,
            "chat_template": processor.prompter.template.source,
            "model_max_length": processor.model.lineup.seq_len,
            "vocab_size": vocabulary.size,
        }
    )


def _tokenize(processor: InputProcessor, body: TokenizeRequest) -> Json:
    processor.served.tier_suffix(body.model)
    if bool(body.messages) == (body.prompt is not None):
        raise InvalidRequest("Give either prompt or messages.", "prompt")
    if body.prompt is None:
        body.check_length(MAX_TOKENIZE_LENGTH)
        ids = processor.prompter.encode(body, special=bool(body.add_special_tokens)).ids
    elif (length := len(body.prompt.encode())) > MAX_TOKENIZE_LENGTH:
        raise InvalidRequest(f"The prompt has {length} bytes; the limit is {MAX_TOKENIZE_LENGTH}.", "prompt")
    else:
        ids = processor.codec.encode(body.prompt, special=body.add_special_tokens is not False)
    names = None
    if body.return_token_strs:  # each is looked up once, since a million look-ups would hold the GIL for long
        known = {id: processor.model.vocabulary.tokenizer.id_to_token(id) for id in set(ids)}
        names = [known[id] for id in ids]
    return {"tokens": ids, "count": len(ids), "max_model_len": processor.model.lineup.seq_len, "token_strs": names}


def _detokenize(processor: InputProcessor, body: DetokenizeRequest) -> Json:
    processor.served.tier_suffix(body.model)
    check_ids(body.tokens, processor.model.lineup.vocab_size, "tokens")
    return {"prompt": processor.codec.decode(body.tokens)}
