"""From a JSON schema to a grammar that the engine can be trusted with."""

import json
import threading
import time
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.engine.link import Description

MAX_SCHEMA_BYTES = 128 * 1024
MAX_COMPILE_SECONDS = 0.25  # of CPU time; the engine compiles it again between two steps


class Schemas:
    """Tries each schema out first, so that a bad or slow one never reaches the engine. Call it from a thread."""

    def __init__(self, model: Description) -> None:
        self._model = model
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()

    def grammar(self, schema: Mapping[str, Any]) -> str:
        # Options under x-guidance could switch the checks off.
        text = json.dumps({key: value for key, value in schema.items() if key != "x-guidance"}, ensure_ascii=False)
        if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
            raise GrammarError(f"The schema in response_format has {size} bytes; the limit is {MAX_SCHEMA_BYTES}.")
        try:
            # With free white space, a small model can write nothing else until max_tokens.
            grammar = LLMatcher.grammar_from_json_schema(
                text, overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except ValueError as error:
            raise GrammarError(f"The schema in response_format is not valid: {error}") from error

        with self._lock:
            self._grammars = self._grammars or Grammars(self._model.vocabulary, self._model.spec.vocab_size)
        started = time.thread_time()
        self._grammars.compile(grammar).allowed()
        if time.thread_time() - started > MAX_COMPILE_SECONDS:
            message = f"The schema in response_format takes over {MAX_COMPILE_SECONDS} s to compile."
            raise GrammarError(f"{message} Simplify its patterns, enums and length bounds.")
        return grammar
