"""A vocabulary as llguidance wants it: each token's bytes, and a way to encode the text that a grammar forces.

It could read tokenizer.json itself, but that takes twice as long, and it would then encode a forced `<code>` as the
added token of that name, which its own grammar refuses.
"""

from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.spellings import spellings
from tierserve.model.tokenization.tokenizer import with_added_tokens


class GrammarTokens:
    """For `llguidance.TokenizerWrapper`. A grammar matches a special token only by its id, never as text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = vocabulary.tokenizer
        if not vocabulary.eos_ids:
            raise ValueError("it has no end token")
        if not any(kind in repr(tokenizer.decoder) for kind in ("ByteLevel", "ByteFallback")):
            raise ValueError("it has no tokens for single bytes")
        self.eos_token_id, self.tokens = vocabulary.eos_ids[0], spellings(vocabulary)
        added = tokenizer.get_added_tokens_decoder()
        self._special = {id for id, each in added.items() if each.special or _is_tag(each.content)}
        self.special_token_ids = sorted(self._special)
        ordinary = {id: token for id, token in added.items() if id not in self._special}
        self._plain = with_added_tokens(tokenizer, ordinary.values())
        self._ids = {self._plain.token_to_id(token.content): id for id, token in ordinary.items()}
        self._bytes = {raw[0]: id for id, raw in enumerate(self.tokens) if len(raw) == 1 and id not in self._special}

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's own ids, if they spell exactly this text. A normalizer, for one, may have changed it."""
        for lead in ("", "\0"):  # the second takes the word mark that SentencePiece puts in front of a text
            encoding = self._plain.encode(lead + text.decode(errors="replace"), add_special_tokens=False)
            ids = [self._ids.get(id, id) for id in encoding.ids]
            start, spelled = len(ids), b""
            while start and len(spelled) < len(text):
                start -= 1
                spelled = self.tokens[ids[start]] + spelled
            if spelled == text and self._special.isdisjoint(ids[start:]):
                return ids[start:]
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _is_tag(content: str) -> bool:
    return content.startswith("<") and content.endswith(">")
