"""Finds the calls in an answer's text, for any format in formats.py."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tierserve.text.cursor import Cursor, Resumable
from tierserve.text.pieces import Arguments, CallStart, Piece, Text
from tierserve.text.tools.formats import CallFormat

_ARGUMENT_KEYS = ("arguments", "parameters")
_FIRST_KEYS = [f'"{key}"' for key in ("name", "type", *_ARGUMENT_KEYS)]
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_WORD = re.compile(r"\w*")
_FENCE = "```"


@dataclass(frozen=True)
class ExpectedCalls:
    """The calls that an answer may have."""

    form: CallFormat
    names: frozenset[str]
    constrained: bool = False  # a grammar fixes their layout
    after_text: bool = True  # they need not start the answer


class CallReader:
    """A call is held until it is whole, so that one that does not parse can still go out as text.

    With `eager`, a call that a grammar constrains is streamed as it is written.
    """

    def __init__(self, expected: ExpectedCalls, cursor: Cursor, emit: Callable[[Piece], None], *, eager: bool) -> None:
        self._expected, self._form, self._cursor, self._emit = expected, expected.form, cursor, emit
        self._eager = eager and expected.constrained
        self._count = 0

    def read(self) -> Resumable[None]:
        cursor, form, expected = self._cursor, self._form, self._expected
        # Small models forget the markers. A grammar takes that for text, and has then not checked the arguments.
        if not (expected.constrained or form.divider):
            yield from self._loose_calls()
        elif form.unmarked:
            yield from self._calls(marked=False)
        while True:
            if not (yield from cursor.accept([form.opening])):
                if not (yield from cursor.until(form.opening if expected.after_text else "", self._emit_text)):
                    return
            elif not (yield from self._calls(marked=True)):
                self._emit_text(cursor.take())

    def _loose_calls(self) -> Resumable[None]:
        """Calls that start the answer with no markers, or inside a Markdown code block."""
        cursor = self._cursor
        if fenced := (yield from cursor.accept([_FENCE])):
            yield from cursor.skip(_WORD)
        marked = bool(fenced and (yield from cursor.accept([self._form.opening])))
        if not (yield from self._calls(marked=marked, fence=fenced or "")):
            cursor.at = 0

    def _calls(self, *, marked: bool, fence: str = "") -> Resumable[bool]:
        """Reads a run of calls with its punctuation. If there is none, it reads nothing."""
        cursor, start, before = self._cursor, self._cursor.at, self._count
        listed = (marked or not self._expected.constrained) and (yield from cursor.accept(["["]))
        while (yield from self._call(marked)):
            cursor.take()
            yield from cursor.accept([",", ";"])
        if self._count == before:
            cursor.at = start
            return False
        cursor.at = 0
        if listed:
            yield from cursor.accept([","])
            if not (yield from cursor.accept(["]"])):
                cursor.at = 0
        for ending in filter(None, [self._form.closing, fence]):
            yield from cursor.accept([ending])
        cursor.take()
        yield from cursor.skip()
        if cursor.at == len(cursor.text):
            cursor.take()
        cursor.at = 0
        return True

    def _call(self, marked: bool) -> Resumable[bool]:
        cursor, form = self._cursor, self._form
        start = cursor.at
        if not (form.divider or self._eager):
            if not ((yield from cursor.accept(["{"])) and (yield from cursor.accept(_FIRST_KEYS))):
                return False
            call = _parse(cursor.text[start : cursor.at], marked) if (yield from cursor.brackets(1)) else None
            return call is not None and call[0] in self._expected.names and self._emit_call(*call)

        if (name := (yield from self._head())) is None:
            return False
        start = cursor.at
        if not (yield from cursor.accept(["{"])) and not self._eager:
            return False
        if not self._eager:
            arguments = _object(cursor.text[start : cursor.at]) if (yield from cursor.brackets(1)) else None
            return arguments is not None and self._emit_call(name, arguments)
        cursor.text, cursor.at = cursor.text[start:], cursor.at - start
        self._emit_start(name)
        yield from cursor.brackets(1, self._emit_arguments)
        self._emit_arguments(cursor.take())
        if form.foot:
            yield from cursor.accept([form.foot])
        return True

    def _head(self) -> Resumable[str | None]:
        """Reads up to a call's arguments, and gives the tool's name."""
        cursor, form = self._cursor, self._form
        heads = {form.head(name): name for name in self._expected.names}
        if form.id_marker:
            heads |= {name + form.id_marker: name for name in self._expected.names}
        if (head := (yield from cursor.accept(heads))) is None:
            return None
        if head != form.head(heads[head]):
            yield from cursor.skip(_WORD)
            if not (yield from cursor.accept([form.divider])):
                return None
        return heads[head]

    def _emit_call(self, name: str, arguments: str) -> bool:
        self._emit_start(name)
        self._emit_arguments(arguments)
        return True

    def _emit_start(self, name: str) -> None:
        self._emit(CallStart(self._count, f"call_{secrets.token_hex(12)}", name))
        self._count += 1

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._emit(Arguments(self._count - 1, text))

    def _emit_text(self, text: str) -> None:
        if text:
            self._emit(Text(text))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_STRICT = json.JSONDecoder(parse_constant=_refuse)


def _parse(text: str, marked: bool) -> tuple[str, str] | None:
    """A call's name and arguments. With no markers around it, an object that has no arguments is not a call."""
    try:
        call = json.loads(text, strict=False)
        name = call.get("name")
        absent: object = {} if marked and len(call) == 1 else None
        given = next((call[key] for key in _ARGUMENT_KEYS if key in call), absent)
        if head := _HEAD.match(text):
            given = text[head.end() : json.JSONDecoder(strict=False).raw_decode(text, head.end())[1]]
        arguments = _object(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, RecursionError):
        return None
    return (name, arguments) if isinstance(name, str) and arguments else None


def _object(text: str) -> str | None:
    """The text as the model wrote it, if it is a JSON object. Raw line breaks in its strings are mended."""
    try:
        try:
            value = _STRICT.decode(text)
            text.encode()
        except ValueError:
            text = json.dumps(value := json.loads(text, strict=False), allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return text.strip() if isinstance(value, dict) else None
