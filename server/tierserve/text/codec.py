"""Between text and token ids."""

import re
from collections.abc import Sequence

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.text.control import LiteralEncoder

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BATCH = 8192  # ids decoded in a call


class Codec:
    """A tokenizer with every token's bytes at hand, so that decoding a stream is a look-up."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        tokenizer.no_truncation()  # a tokenizer.json may ask for either, and input is never cut silently
        tokenizer.no_padding()

        added = tokenizer.get_added_tokens_decoder()
        # An added token may have no row in the model's table, as Gemma 3 1B's image token has none. It is read as text.
        self.surplus = {id: token for id, token in added.items() if id >= vocab_size}
        self._literal = LiteralEncoder(tokenizer, self.surplus)

        # Decoded after an anchor, because some decoders drop the space at the start of a text.
        anchor = self.encode("a", special=False)[:1]
        skip = len(self.decode(anchor))
        self.spellings: list[bytes] = []
        for start in range(0, vocab_size, _BATCH):
            ids = range(start, min(start + _BATCH, vocab_size))
            texts = tokenizer.decode_batch([(*anchor, id) for id in ids], skip_special_tokens=False)
            self.spellings += [self._spell(id, text[skip:]) for id, text in zip(ids, texts, strict=True)]
        self.plain_spellings = self.spellings.copy()
        for id in added.keys() - self.surplus.keys():
            self.plain_spellings[id] = b"" if added[id].special else self.spellings[id]
        self.longest = max(map(len, self.spellings))

        # SentencePiece marks a text's first word as it does every other, and its decoder drops that space. If this is
        # true, a chat reply loses one leading space. A completion continues its prompt, and keeps it.
        word = next((id for id, raw in enumerate(self.spellings) if raw[:1] == b" " and id not in added), None)
        self.marks_first_word = word is not None and not self.decode([word]).startswith(" ")

    def encode(self, text: str, *, special: bool) -> list[int]:
        """`special` adds the tokens that the tokenizer puts around a text, such as a start token."""
        try:  # only the batch calls release the GIL
            ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        except TypeError as error:
            raise InvalidRequest("The prompt has a lone surrogate, which is not valid Unicode.", "prompt") from error
        if self.surplus and self._literal.found(ids):
            return self._literal.encode(text, masked="", special=special)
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
