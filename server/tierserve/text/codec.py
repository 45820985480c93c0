"""Encodes text as token ids, and decodes them."""

from collections.abc import Sequence

from tierserve.errors import InvalidRequest
from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.spellings import spellings


class Codec:
    """A tokenizer with every token's bytes at hand, so that decoding a stream is a look-up."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        tokenizer.no_truncation()  # a tokenizer.json may ask for either, and input is never cut silently
        tokenizer.no_padding()

        self.spellings = [*spellings(vocabulary), *[b""] * (vocab_size - vocabulary.size)]  # a table may be padded
        self.plain_spellings = self.spellings.copy()
        added = tokenizer.get_added_tokens_decoder()
        for id, token in added.items():
            if token.special:
                self.plain_spellings[id] = b""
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
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def name(self, id: int) -> str:
        return self.spellings[id].decode(errors="replace")
