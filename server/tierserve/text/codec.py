"""Between text and token ids."""

import re
from collections.abc import Sequence

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Codec:
    """A tokenizer with every token's bytes at hand, so that decoding a stream is a look-up."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        tokenizer.no_truncation()  # a tokenizer.json may ask for either, and input is never cut silently
        tokenizer.no_padding()

        # Decoded after an anchor, because some decoders drop the space at the start of a text.
        word = self.encode("a", special=False)
        anchor = word[:1]
        skip = len(tokenizer.decode(anchor, skip_special_tokens=False))
        texts = tokenizer.decode_batch([[*anchor, id] for id in range(vocab_size)], skip_special_tokens=False)
        self.spellings = [self._spell(id, text[skip:]) for id, text in enumerate(texts)]
        special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self.plain_spellings = [b"" if id in special else raw for id, raw in enumerate(self.spellings)]
        self.longest = max(map(len, self.spellings))
        # SentencePiece marks a text's first word as it does every other, so a chat reply should lose one leading space.
        self.marks_first_word = b"".join(self.spellings[id] for id in word if id < vocab_size).startswith(b" ")

    def encode(self, text: str, *, special: bool) -> list[int]:
        """`special` adds the tokens that the tokenizer puts around a text, such as a start token."""
        try:  # only the batch calls release the GIL
            ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        except TypeError as error:
            raise InvalidRequest("The prompt has a lone surrogate, which is not valid Unicode.", "prompt") from error
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def name(self, id: int) -> str:
        return self.spellings[id].decode(errors="replace")

    def _spell(self, id: int, text: str) -> bytes:
        """The decoder hides a part of a character behind U+FFFD; the vocabulary's own entry has the bytes."""
        if "\ufffd" not in text:
            return text.encode()
        entry = self._tokenizer.id_to_token(id) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", entry):
            return bytes.fromhex(entry[3:5])
        return text.encode() if "\ufffd" in entry else bytes(_BYTE_OF[letter] for letter in entry)
