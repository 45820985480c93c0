"""Text that arrives a token at a time: whole characters only, and never a part of a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence


class Utf8Decoder:
    """Decodes UTF-8 piece by piece. Bytes that never complete become U+FFFD."""

    def __init__(self) -> None:
        self._pending = b""
        self._count = 0

    def push(self, piece: bytes) -> tuple[str, int]:
        """Gives the characters that are now whole, and the index of the one in which `piece` starts."""
        offset = self._count
        if self._pending and piece and piece[0] & 0xC0 != 0x80:
            offset += len(self.rest())
        data = self._pending + piece
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        self._count += len(text)
        return text, offset

    def rest(self) -> str:
        return self._pending.decode(errors="replace")


class StopChecker:
    """Holds back the end of a text for as long as it could be the start of a stop string."""

    def __init__(self, strings: Sequence[str], *, keep: bool = False) -> None:
        self._strings = [string for string in strings if string]
        self._initials = {string[0] for string in self._strings}
        self._keep = keep  # whether the stop string itself is part of the text
        self.held = ""
        self.found = False
        self.match: str | None = None

    def push(self, text: str, *, armed: bool = True) -> str:
        """Gives the text that is safe to send. Unless `armed`, a stop string that ends in `text` is passed over."""
        if not self._strings:
            return text
        known, text = len(self.held), self.held + text
        matches = [
            (start, start + len(string))
            for string in self._strings
            if armed and (start := text.find(string, max(known - len(string) + 1, 0))) >= 0
        ]
        if matches:
            start, end = min(matches)
            self.held, self.found, self.match = "", True, text[start:end]
            return text[: end if self._keep else start]
        safe = next((start for start in range(len(text)) if self._may_begin(text, start)), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _may_begin(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        end = text[start:]
        return any(len(string) > len(end) and string.startswith(end) for string in self._strings)
