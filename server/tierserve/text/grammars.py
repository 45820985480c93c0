"""From the form that a request wants for its answer to a grammar that the engine can be trusted with."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.model.model import Vocabulary
from tierserve.text.schema import MAX_COMPILE_SECONDS, MAX_SCHEMA_BYTES, Schemas


class AnswerFormat(NamedTuple):
    """By kind, `value` is a JSON schema, a regular expression, a list of strings, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str = "response_format"  # the request's field, for errors


class Compiler:
    """Tries each new grammar out, so that a bad or slow one never reaches the engine. That can take a second."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._schemas = Schemas(vocabulary, vocab_size)
        self.checked = lru_cache(maxsize=64)(self._check)

    def grammar(self, form: AnswerFormat) -> str:
        kind, value, param = form
        if kind == "json":
            return self.schema(value, param, param)
        if kind == "choice" and not value:
            raise GrammarError(f"{param} needs at least one choice.", param)
        check_size(value, f"The {kind} in {param}", param)
        try:
            if kind == "regex":
                grammar = LLMatcher.grammar_from_regex(value)
            elif kind == "choice":
                grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}")
            else:
                grammar = LLMatcher.grammar_from_lark(any_to_lark(value))
        except Exception as error:  # the converter from GBNF raises no narrower class
            raise GrammarError(f"The {kind} in {param} is not valid: {str(error)[:300]}", param) from error
        return self.checked(grammar, f"The {kind} in {param}", param)

    def schema(self, schema: Mapping[str, Any], place: str, param: str) -> str:
        try:
            return self._schemas.grammar(schema)
        except GrammarError as error:
            raise GrammarError(str(error).replace("response_format", place), param) from error

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._vocabulary, self._vocab_size)

    def _check(self, grammar: str, subject: str, param: str) -> str:
        try:
            seconds = self._grammars.cost(grammar)
        except GrammarError as error:
            raise GrammarError(str(error).replace("The grammar", subject, 1), param) from error
        if seconds > MAX_COMPILE_SECONDS:
            raise GrammarError(f"{subject} takes over {MAX_COMPILE_SECONDS} s to compile: make it simpler.", param)
        return grammar


def literal(text: str) -> str:
    """A string in Lark's syntax."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def check_size(value: object, subject: str, param: str) -> None:
    try:
        size = len((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(f"{subject} is not valid: {str(error)[:100]}", param) from error
    if size > MAX_SCHEMA_BYTES:
        raise GrammarError(f"{subject} has {size} bytes; the limit is {MAX_SCHEMA_BYTES}.", param)
