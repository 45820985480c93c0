"""Reading text that is still arriving. Each method is a generator that yields whenever it needs more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

Result = TypeVar("Result")
Resumable = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'["\\]')
_STRUCTURE = re.compile(r"[^\s0-9a-zE,:.+-]")  # a bracket, a quote, or what JSON has no use for


class Cursor:
    """`text` is the buffer that has not been consumed, and `at` is the position in it. Lower `at` to backtrack."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def take(self) -> str:
        """Consumes and returns the text before the position."""
        taken, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return taken

    def skip(self, space: re.Pattern[str] = _SPACE) -> Resumable[None]:
        while True:
            if match := space.match(self.text, self.at):
                self.at = match.end()
            if self.ended or self.at < len(self.text):
                return
            yield

    def accept(self, options: Collection[str]) -> Resumable[str | None]:
        """Reads white space and one of the options, or else nothing."""
        start = self.at
        yield from self.skip()
        while not (found := next((each for each in options if self.text.startswith(each, self.at)), None)):
            rest = self.text[self.at :]
            if self.ended or not any(each.startswith(rest) for each in options):
                self.at = start
                return None
            yield
        self.at += len(found)
        return found

    def until(self, marker: str, give: Callable[[str], None]) -> Resumable[bool]:
        """Passes `give` the text before the marker, less its trailing white space. Returns whether the marker came."""
        while (end := self.text.find(marker, self.at) if marker else -1) < 0 and not self.ended:
            self.at = max(self.at, len(self.text[: self._partial(marker)].rstrip()) if marker else len(self.text))
            give(self.take())
            yield
        self.at = len(self.text) if end < 0 else max(self.at, len(self.text[:end].rstrip()))
        give(self.take())
        return end >= 0

    def brackets(self, depth: int, give: Callable[[str], None] | None = None) -> Resumable[bool]:
        """Reads JSON, from inside `depth` brackets or else just before one, until all close. Returns if they did."""
        in_string = False
        while True:
            match = (_IN_STRING if in_string else _STRUCTURE).search(self.text, self.at)
            if not match or (in_string and match[0] == "\\" and match.end() == len(self.text)):
                self.at = match.start() if match and not self.ended else len(self.text)
                if give:
                    give(self.take())
                if self.ended:
                    return False
                yield
                continue
            self.at = match.end()
            if match[0] == '"':
                in_string = not in_string
            elif in_string:
                self.at += 1  # the escaped character
            elif match[0] not in "{[]}":
                return False
            elif not (depth := depth + (1 if match[0] in "{[" else -1)):
                return True

    def _partial(self, marker: str) -> int:
        """The index from which the text's end could be the start of the marker, or else the text's length."""
        start = max(len(self.text) - len(marker), 0)
        while (start := self.text.find(marker[0], start)) >= 0:
            if marker.startswith(self.text[start:]):
                return start
            start += 1
        return len(self.text)
