"""From the form that a request wants for its answer to a grammar that the engine can be trusted with."""

import json
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.model.model import Vocabulary
from tierserve.text.schema import MAX_COMPILE_SECONDS, MAX_SCHEMA_BYTES, schema_grammar

_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


class AnswerFormat(NamedTuple):
    """By kind, `value` is a JSON schema, a regular expression, a list of strings, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str = "response_format"  # the request's field, for errors


class SlowGrammar(GrammarError):
    pass


class Compiler:
    """Tries each new grammar out, so that a bad or slow one never reaches the engine. That can take a second."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self.checked = lru_cache(maxsize=64)(self._check)

    def grammar(self, form: AnswerFormat) -> str:
        subject = f"The {_NAMES[form.kind]} in {form.param}"
        return self.checked(translate(form, subject), subject, form.param)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._vocabulary, self._vocab_size)

    def _check(self, grammar: str, subject: str, param: str) -> str:
        try:
            seconds = self._grammars.cost(grammar)
        except GrammarError as error:
            raise GrammarError(str(error).replace("The grammar", subject, 1), param) from error
        if seconds > MAX_COMPILE_SECONDS:
            message = f"{subject} takes over {MAX_COMPILE_SECONDS} s to compile."
            raise SlowGrammar(f"{message} Make it shorter, or give it simpler patterns.", param)
        return grammar


_NAMES = {"json": "schema", "regex": "regex", "choice": "list of choices", "grammar": "grammar"}


def translate(form: AnswerFormat, subject: str) -> str:
    """The grammar in llguidance's format, not yet tried out. `subject` starts the sentence of an error."""
    kind, value, param = form
    check_size(value, subject, param)
    if kind == "choice" and not value:
        raise GrammarError(f"{subject} is empty: give it at least one.", param)
    try:
        if kind == "json":
            return schema_grammar(value)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(value)
        if kind == "choice":
            return lark(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, value))}")
        return lark(gbnf_to_lark(value) if _GBNF.search(value) else value)
    except Exception as error:  # the converter from GBNF raises no narrower class
        raise GrammarError(f"{subject} is not valid: {str(error)[:300]}", param) from error


def lark(rules: str, parts: Mapping[str, str] | None = None) -> str:
    """`parts` are other grammars, which the rules use as `@name`."""
    named = [{**json.loads(part)["grammars"][0], "name": name} for name, part in (parts or {}).items()]
    return json.dumps({"grammars": [{"lark_grammar": rules}, *named]})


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
