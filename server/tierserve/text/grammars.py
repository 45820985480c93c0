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
from tierserve.text.schema import schema_grammar

MAX_SCHEMA_BYTES = 128 * 1024
MAX_COMPILE_SECONDS = 0.25  # of CPU time; the engine compiles it again between two steps
# The converter from GBNF is in Python, and its time grows with the rules times the bytes.
MAX_GBNF_RULES, MAX_GBNF_BYTES = 256, 16 * 1024
_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_NAMES = {"json": "schema", "regex": "regex", "choice": "list of choices", "grammar": "grammar"}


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
        return lark(_from_gbnf(value) if _GBNF.search(value) else value)
    except Exception as error:  # the converter from GBNF raises no narrower class
        raise GrammarError(f"{subject} is not valid: {str(error)[:300]}", param) from error


@lru_cache(maxsize=64)
def _from_gbnf(text: str) -> str:
    if text.count("::=") > MAX_GBNF_RULES or len(text.encode()) > MAX_GBNF_BYTES:
        raise ValueError(f"GBNF may have {MAX_GBNF_RULES} rules and {MAX_GBNF_BYTES} bytes. Use Lark for more.")
    return gbnf_to_lark(text)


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
