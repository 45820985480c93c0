"""The bytes that each token stands for in the middle of a text."""

import re
from functools import lru_cache

from tierserve.model.model import Vocabulary

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BATCH = 8192  # ids decoded in a call


@lru_cache(maxsize=1)  # the detokenizer and the grammars both ask
def spellings(vocabulary: Vocabulary) -> tuple[bytes, ...]:
    """By id. Each token is decoded after an anchor, because some decoders drop the space at the start of a text."""
    tokenizer = vocabulary.tokenizer
    anchor = tokenizer.encode("a", add_special_tokens=False).ids[:1]
    skip = len(tokenizer.decode(anchor, skip_special_tokens=False))
    spelled = list[bytes]()
    for start in range(0, vocabulary.size, _BATCH):
        ids = range(start, min(start + _BATCH, vocabulary.size))
        texts = tokenizer.decode_batch([(*anchor, id) for id in ids], skip_special_tokens=False)
        spelled += [
            _fragment(tokenizer.id_to_token(id) or "", text[skip:]) if "\ufffd" in text else text[skip:].encode()
            for id, text in zip(ids, texts, strict=True)
        ]
    return tuple(spelled)


def _fragment(entry: str, text: str) -> bytes:
    """The decoder hides a part of a character behind U+FFFD; the vocabulary's own entry has the bytes."""
    if re.fullmatch("<0x[0-9A-F]{2}>", entry):
        return bytes.fromhex(entry[3:5])
    return bytes(map(_BYTE_OF.__getitem__, entry)) if _BYTE_OF.keys() >= set(entry) else text.encode()
