"""Control tokens, and how to encode a text in which some of their spellings are only text.

Such a text comes with a *masked* copy of the same length, in which each spelling that is only text has a character
replaced (see masking.py).
"""

import re
import secrets
from collections import Counter
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.tokenizer import with_added_tokens

# Many tokenizers do not mark these as special, so that they survive decoding.
_CONTROL_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?(think|tool_call|tool_response)>|<(start|end)_of_turn>")
_HTML = ("<code>", "</code>")  # SmolLM3's template names these too, but in a message they are far more often markup


def control_tokens(vocabulary: Vocabulary) -> dict[int, AddedToken]:
    """The added tokens that give a prompt its structure. Others, such as Gemma's `<table>`, are ordinary text."""
    templates = f"{vocabulary.chat_template or ''} {vocabulary.tool_template or ''}"
    return {
        id: token
        for id, token in vocabulary.tokenizer.get_added_tokens_decoder().items()
        if token.special
        or id in vocabulary.eos_ids
        or _CONTROL_SHAPE.fullmatch(token.content)
        or (token.content[0] in "<[" and token.content in templates and token.content not in _HTML)
    }


class LiteralEncoder:
    """Reads the spellings of some added tokens as plain text, except where the masked copy has them whole."""

    def __init__(self, tokenizer: Tokenizer, tokens: dict[int, AddedToken]) -> None:
        self._tokenizer = tokenizer
        self._spellings = {id: token.content for id, token in tokens.items()}
        self._secret = secrets.token_hex(8)

    def control_ids(self, ids: list[int]) -> list[int]:
        return list(filter(self._spellings.__contains__, ids))

    def has_only_template_tokens(self, ids: list[int], text: str, masked: str) -> bool:
        """Whether every control token in `ids` is one that the template wrote, as in nearly every prompt."""
        counts = ((self._spellings[id], count) for id, count in Counter(self.control_ids(ids)).items())
        return all(count == masked.count(spelling) == text.count(spelling) for spelling, count in counts)

    def encode(self, text: str, masked: str, *, special: bool) -> list[int]:
        """Encodes the text in one piece, since white space and word marks depend on what is beside a token."""
        usual = self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        pieces, done = [], 0
        for id, (start, end) in zip(usual.ids, usual.offsets, strict=True):
            if id in self._spellings and (at := masked.find(self._spellings[id], start, end)) >= 0:
                pieces += [text[done:at], self._alias(id)]
                done = at + len(self._spellings[id])
        aliased, originals = self._aliased_tokenizer
        encoding = aliased.encode_batch_fast(["".join(pieces) + text[done:]], add_special_tokens=False)[0]
        ids = [original for id in encoding.ids for original in originals.get(id, (id,))]
        before, after = self._surrounding_ids if special else ([], [])
        return before + ids + after

    def _alias(self, id: int) -> str:
        return f"<{self._secret}{id}>"

    @cached_property
    def _surrounding_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        encoding = self._tokenizer.encode("a")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [len(encoding.ids)]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Tokenizer, dict[int | None, tuple[int, ...]]]:
        """A tokenizer that knows these tokens only by secret aliases, and what its ids stand for where they differ."""
        added = {
            id: AddedToken(
                self._alias(id) if id in self._spellings else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in self._tokenizer.get_added_tokens_decoder().items()
        }
        aliased = with_added_tokens(self._tokenizer, added.values())
        model = aliased.model
        # The model's own merges may arrive at a control token too. Then it is spelled letter by letter.
        originals = {
            id: tuple(piece.id for letter in spelling for piece in model.tokenize(letter))
            for id, spelling in self._spellings.items()
            if model.id_to_token(id) == spelling != getattr(model, "unk_token", None)
        }
        return aliased, originals | {aliased.token_to_id(token.content): (id,) for id, token in added.items()}
