"""A prompt as token ids that the model can take."""

from typing import NamedTuple

from tierserve.engine.protocol import Description
from tierserve.errors import ContextLengthExceeded, InvalidRequest
from tierserve.text.codec import Codec

PIECE_LENGTH = 16_384  # characters; tokenizing takes about 200 bytes of memory for each token
BYTES_PER_TOKEN = 5  # a little more than prose has, so that a prompt which fits is seldom tokenized twice


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # as it was written, if the ids stand for all of it


def check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        stray = min(ids) if min(ids) < 0 else max(ids)
        message = f"{param} has the token id {stray}, outside the vocabulary: ids run from 0 to {vocab_size - 1}."
        raise InvalidRequest(message, param)


def readable_end(text: str, codec: Codec, context: int, *, truncate: bool, param: str) -> str:
    """Refuses a text that is far longer than the context, or with `truncate` returns its end.

    It tokenizes only enough to know, so megabytes of text cost little. The result may still exceed the context.
    """
    most = _readable_length(text, codec, context)
    if len(text) > most and not truncate:
        details = f"The prompt has {len(text)} characters, far more than that holds."
        raise ContextLengthExceeded(context, f"{details} Shorten it, or set truncate_prompt_tokens.", param)
    return text[-most:]


def _readable_length(text: str, codec: Codec, context: int) -> int:
    """How many characters at the text's end hold well over a context of tokens, if it has that many.

    A character may be four tokens or a small part of one, so a long text is counted piece by piece from its end.
    """
    most = 2 * context * codec.longest
    cheap = max(PIECE_LENGTH, BYTES_PER_TOKEN * context)
    if len(text) <= cheap and len(text.encode(errors="replace")) <= cheap:
        return most
    length = tokens = 0
    while length < min(len(text), most):
        end = len(text) - length
        tokens += len(codec.encode(text[max(end - PIECE_LENGTH, 0) : end], special=False))
        length += PIECE_LENGTH
        if tokens > 2 * context:  # the margin covers the tokens that the cuts have split
            return min(length, most)
    return most


def read_prompt(
    given: str | list[int] | Prompt,
    codec: Codec,
    model: Description,
    *,
    special: bool,
    keep_last: int | None,
    param: str,
) -> Prompt:
    """An empty prompt starts a new document. Ids are taken as they are, with no start token."""
    if isinstance(given, str):
        text = readable_end(given, codec, model.lineup.seq_len, truncate=keep_last is not None, param=param)
        prompt = Prompt(codec.encode(text, special=special) if text else [], given)
    else:
        prompt = given if isinstance(given, Prompt) else Prompt(given, None)
    if not prompt.ids:
        prompt = Prompt([model.vocabulary.start_id], prompt.text or "")
    check_ids(prompt.ids, model.lineup.vocab_size, param)
    if keep_last is not None and len(prompt.ids) > keep_last:
        return Prompt(prompt.ids[-keep_last:], None)
    return prompt
