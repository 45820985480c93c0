"""Tells a request's text from the template's own in a rendered prompt, so that no message can forge a control token.

The first and last characters of control tokens, in practice brackets, are swapped for stand-ins wherever the request
has them. However the template then trims, splits, joins or quotes that text, a control token that is whole in its
output is the template's own.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from tierserve.errors import InvalidRequest

# Rare ideographs: they have no case, are not white space, and Python prints them unescaped.
_STAND_INS = range(0x20000, 0x2A6D7)


class MaskFactory:
    """Knows which characters to hide for one vocabulary, and makes a `Mask` for each prompt."""

    def __init__(self, spellings: Collection[str], assistant_tags: Collection[str]) -> None:
        self._brackets = {end for spelling in spellings for end in (spelling[0], spelling[-1]) if _is_punctuation(end)}
        # Hiding a letter everywhere would hide the roles from the template, so these are hidden only when whole.
        self._words = [spelling for spelling in spellings if not _is_punctuation(spelling[0])]
        self._tags = re.compile(f"({'|'.join(map(re.escape, assistant_tags))})")

    def for_text(self, text: str) -> "Mask":
        """A mask whose stand-ins are not in the text."""
        hidden = sorted(self._brackets.union(word[0] for word in self._words))
        used = () if text.isascii() else set(text)
        stand_ins = dict(zip(hidden, (each for each in map(chr, _STAND_INS) if each not in used), strict=False))
        if len(stand_ins) < len(hidden):
            raise InvalidRequest("The messages use every ideograph of CJK Extension B: leave a few out.", "messages")
        swaps = {word: stand_ins[word[0]] + word[1:] for word in self._words}
        return Mask(swaps | {bracket: stand_ins[bracket] for bracket in self._brackets}, self._tags)


class Mask:
    def __init__(self, swaps: Mapping[str, str], assistant_tags: re.Pattern[str]) -> None:
        self._swaps, self._tags = swaps, assistant_tags

    def hide(self, value: Any) -> Any:
        """Masks every string in a JSON value, keys too."""
        if isinstance(value, str):
            for plain, masked in self._swaps.items():
                value = value.replace(plain, masked)
            return value
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def hide_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """In an assistant's message, the tags that the model itself writes, such as `<think>`, stay unmasked."""
        masked: dict[str, Any] = self.hide(message)
        if message.get("role") == "assistant" and isinstance(message.get("content"), str):
            parts = self._tags.split(message["content"])
            parts[::2] = self.hide(parts[::2])
            masked["content"] = "".join(parts)
        return masked

    def reveal(self, rendered: str) -> tuple[str, str]:
        """Returns the text with its stand-ins swapped back, and the masked copy, which has the same length."""
        originals = {masked[0]: plain[0] for plain, masked in self._swaps.items()}
        for stand_in in originals:  # as `tojson(ensure_ascii=True)` writes it
            rendered = rendered.replace(json.dumps(stand_in)[1:-1], stand_in)
        text = rendered
        for stand_in, original in originals.items():
            text = text.replace(stand_in, original)
        return text, rendered


def _is_punctuation(character: str) -> bool:
    return not (character.isalnum() or character.isspace() or character == "_")
