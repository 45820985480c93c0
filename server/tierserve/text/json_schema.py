"""From a JSON schema to a grammar."""

import json

from llguidance import LLMatcher

from tierserve.text.schema_keywords import drop_redundant_keywords


def schema_grammar(text: str) -> str:
    """In llguidance's format. It raises ValueError for some bad schemas, and only compiling it finds the rest."""
    schema = json.loads(text)
    schema.pop("x-guidance", None)  # its options could switch the checks off
    drop_redundant_keywords(schema)
    # With free white space, a small model can write nothing else until max_tokens.
    return LLMatcher.grammar_from_json_schema(
        json.dumps(schema, ensure_ascii=False),
        overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )
