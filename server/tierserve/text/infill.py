"""Fill-in-the-middle prompts, for models whose tokenizers have the tokens for them."""

from typing import NamedTuple

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary


class _Format(NamedTuple):
    layout: str
    markers: tuple[str, ...]


_PREFIX_FIRST = "{0}{prefix}{1}{suffix}{2}"
_FORMATS = (
    _Format(_PREFIX_FIRST, ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")),  # StarCoder
    _Format(_PREFIX_FIRST, ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")),  # Qwen, CodeGemma
    _Format(_PREFIX_FIRST, ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>")),  # DeepSeek
    _Format("{0}{suffix}{1}{prefix}", ("[SUFFIX]", "[PREFIX]")),  # Codestral
)
# A chat model's end token is the end of a turn, but it was trained to end an infill with one of these.
_ENDS = (
    *("<|endoftext|>", "<\uff5cend▁of▁sentence\uff5c>", "<eos>"),
    *("<file_sep>", "<|file_sep|>", "<|file_separator|>", "<repo_name>", "<|repo_name|>", "<fim_pad>", "<|fim_pad|>"),
)


class Infill(NamedTuple):
    text: str  # to be read like any other prompt of a completion, with the tokenizer's start token
    stop_ids: frozenset[int]  # any of these ends the middle


def infill(vocabulary: Vocabulary, prefix: str, suffix: str) -> Infill:
    """A prompt whose continuation is the text between `prefix` and `suffix`."""
    id_of = vocabulary.tokenizer.token_to_id
    for layout, markers in _FORMATS:
        if None not in map(id_of, markers):
            ends = (id for token in (*markers, *_ENDS) if (id := id_of(token)) is not None)
            return Infill(
                layout.format(*markers, prefix=prefix, suffix=suffix), frozenset([*vocabulary.eos_ids, *ends])
            )
    raise InvalidRequest(
        "This model's tokenizer has no fill-in-the-middle tokens: leave suffix out, or serve a code model such as "
        "Qwen2.5-Coder.",
        "suffix",
    )
