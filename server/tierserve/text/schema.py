"""From a JSON schema to a grammar that the engine can be trusted with."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher

from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.model.model import Vocabulary
from tierserve.text.keywords import drop_idle_keywords

MAX_SCHEMA_BYTES = 128 * 1024
MAX_COMPILE_SECONDS = 0.25  # of CPU time; the engine compiles it again between two steps


def schema_grammar(schema: Mapping[str, Any]) -> str:
    """In llguidance's format. It raises ValueError for some bad schemas, and only compiling it finds the rest."""
    copy = json.loads(json.dumps(schema))
    copy.pop("x-guidance", None)  # its options could switch the checks off
    drop_idle_keywords(copy)
    # With free white space, a small model can write nothing else until max_tokens.
    return LLMatcher.grammar_from_json_schema(
        json.dumps(copy, ensure_ascii=False),
        overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )


class Schemas:
    """Tries each new schema out, so that a bad or slow one never reaches the engine. That can take a second."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._checked = lru_cache(maxsize=64)(self._check)

    def grammar(self, schema: Mapping[str, Any]) -> str:
        # Options under x-guidance could switch the checks off.
        text = json.dumps({key: value for key, value in schema.items() if key != "x-guidance"}, ensure_ascii=False)
        if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
            raise GrammarError(f"The schema in response_format has {size} bytes; the limit is {MAX_SCHEMA_BYTES}.")
        return self._checked(text)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._vocabulary, self._vocab_size)

    def _check(self, text: str) -> str:
        try:
            grammar = schema_grammar(json.loads(text))
        except ValueError as error:
            raise GrammarError(f"The schema in response_format is not valid: {error}") from error
        if self._grammars.cost(grammar) > MAX_COMPILE_SECONDS:
            message = f"The schema in response_format takes over {MAX_COMPILE_SECONDS} s to compile."
            raise GrammarError(f"{message} Give it fewer properties, or simpler patterns.")
        return grammar
