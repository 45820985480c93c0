"""Turns a request's answer format into a grammar, and checks that the engine can compile it quickly."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from tierserve.engine.grammar import GrammarError, Grammars, on_deep_stack
from tierserve.engine.grammar import prepare as index_tokens
from tierserve.model.model import Vocabulary
from tierserve.text.json_schema import schema_grammar
from tierserve.text.sandbox import OverLimit, Sandbox, resource_limits

Operation = Callable[[Any, Grammars], str]  # what a job does with each of its items
JobResult = list[str] | str  # the operation's result for each item, or else an error message

MAX_SCHEMA_BYTES = 128 * 1024
MAX_COMPILE_SECONDS = 0.25  # of CPU time; the engine compiles it again between two steps
MAX_JOB_SECONDS = 1.0  # for the work that the engine does not repeat
MAX_COMPILE_BYTES = 256 * 2**20
FIRST_TRY_SECONDS = 0.05
# The converter from GBNF is in Python, and its time grows with the rules times the bytes.
MAX_GBNF_RULES, MAX_GBNF_BYTES = 256, 16 * 1024
_GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
_NAMES = {"json": "schema", "regex": "regex", "choice": "list of choices", "grammar": "grammar"}


class AnswerFormat(NamedTuple):
    """By kind, `value` is a JSON schema, a regular expression, a list of strings, or a Lark or GBNF grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str = "response_format"  # the request's field, for errors


class GrammarSource(NamedTuple):
    """An `AnswerFormat` that is within the limit of size."""

    kind: str
    text: str  # a schema and choices are in JSON
    subject: str  # starts the sentence of an error

    @classmethod
    def of(cls, form: AnswerFormat, subject: str) -> "GrammarSource":
        if form.kind == "choice" and not form.value:
            raise GrammarError(f"{subject} is empty: give it at least one.", form.param)
        return cls(form.kind, check_size(form.value, subject, form.param), subject)


class SlowGrammar(GrammarError):
    pass


class GrammarCompiler:
    """Tries each new grammar out in a sandbox, so that a bad or slow one never reaches the engine.

    Any number of threads may call it. Each job is first tried at once with a short time limit, which nearly all meet.
    The rest then run one at a time, so a flood of slow schemas holds up neither the quick ones nor the engine.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._sandbox, self._vocab_size = _sandbox(vocabulary), vocab_size
        self._slow_job_lock = threading.Lock()
        self._cached_attempt = lru_cache(maxsize=128)(self._attempt)

    def grammar(self, form: AnswerFormat) -> str:
        subject = f"The {_NAMES[form.kind]} in {form.param}"
        [grammar] = self.translate([GrammarSource.of(form, subject)], subject, form.param)
        self.check(grammar, subject, form.param)
        return grammar

    def translate(self, sources: Iterable[GrammarSource], subject: str, param: str) -> list[str]:
        """The grammars in llguidance's format, not yet tried out."""
        return self._run(_translate, tuple(sources), MAX_JOB_SECONDS, subject, param)

    def check(self, grammar: str, subject: str, param: str) -> None:
        self._run(_check, ((grammar, subject),), MAX_COMPILE_SECONDS, subject, param)

    def check_each(self, subjects: Mapping[str, str], param: str) -> None:
        """Raises for the first bad grammar, if one is found in time. `subjects` maps each to its name in errors."""
        with suppress(SlowGrammar):
            self._run(_check, tuple(subjects.items()), MAX_JOB_SECONDS, "", param)

    def _run(self, operation: Operation, items: tuple[Any, ...], seconds: float, subject: str, param: str) -> list[str]:
        result = self._cached_attempt(operation, items, seconds)
        if result is None:
            message = f"{subject} takes over {seconds:g} s or {MAX_COMPILE_BYTES >> 20} MB to compile."
            raise SlowGrammar(f"{message} Make it shorter, or give it simpler patterns.", param)
        if isinstance(result, str):
            raise GrammarError(result, param)
        return result

    def _attempt(self, operation: Operation, items: tuple[Any, ...], seconds: float) -> JobResult | None:
        """None if it went over the limits."""
        job = partial(_job, operation, items, self._vocab_size)
        with suppress(OverLimit):
            return self._sandbox.run(partial(job, min(FIRST_TRY_SECONDS, seconds)))
        with self._slow_job_lock, suppress(OverLimit):
            return self._sandbox.run(partial(job, seconds))
        return None


def prepare(vocabulary: Vocabulary) -> None:
    """Starts the sandbox ahead of need, since it takes a second or more to index the tokens."""
    _sandbox(vocabulary).run(bool)


@lru_cache(maxsize=1)
def _sandbox(vocabulary: Vocabulary) -> Sandbox[Vocabulary]:
    return Sandbox(partial(_indexed, vocabulary))


os.register_at_fork(after_in_child=_sandbox.cache_clear)


def _indexed(vocabulary: Vocabulary) -> Vocabulary:
    index_tokens(vocabulary)
    return vocabulary


def _job(
    operation: Operation, items: tuple[Any, ...], vocab_size: int, seconds: float, vocabulary: Vocabulary
) -> JobResult:
    @resource_limits(seconds, MAX_COMPILE_BYTES)
    def work() -> list[str]:
        return [operation(item, grammars) for item in items]

    try:
        grammars = Grammars(vocabulary, vocab_size)
        return on_deep_stack(work)
    except GrammarError as error:
        return str(error)


def _check(item: tuple[str, str], grammars: Grammars) -> str:
    grammar, subject = item
    try:
        grammars.compile(grammar).allowed()
    except GrammarError as error:
        raise GrammarError(str(error).replace("The grammar", subject, 1)) from error
    return ""


def _translate(source: GrammarSource, _: Grammars) -> str:
    kind, text, subject = source
    try:
        if kind == "json":
            return schema_grammar(text)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(text)
        if kind == "choice":
            return lark(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(text)))}")
        return lark(_from_gbnf(text) if _GBNF.search(text) else text)
    except Exception as error:  # the converter from GBNF raises no narrower class
        raise GrammarError(f"{subject} is not valid: {str(error)[:300]}") from error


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


def check_size(value: object, subject: str, param: str) -> str:
    """Refuses a value that is over the limit of size, and returns it as text."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        size = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(f"{subject} is not valid: {str(error)[:100]}", param) from error
    if size > MAX_SCHEMA_BYTES:
        raise GrammarError(f"{subject} has {size} bytes; the limit is {MAX_SCHEMA_BYTES}.", param)
    return text
