import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from tests.ladders import TOKENIZER
from tierserve.engine.grammar import GrammarError, Grammars
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve.text.grammars import AnswerFormat, GrammarCompiler

BYTES = read_vocabulary(TOKENIZER)
V4, V1 = f'"{uuid.UUID(int=7, version=4)}"', f'"{uuid.UUID(int=7, version=1)}"'
RECORD = {"type": "object", "additionalProperties": {"type": "integer"}}
CLOSED = {"type": "object", "properties": {"a": {"type": "integer"}}, "additionalProperties": False}
LIST = {"type": "array", "items": {"type": "integer"}}


def allows(schema, text):
    constraint = Grammars(BYTES, 272).start(GrammarCompiler(BYTES, 272).grammar(AnswerFormat("json", schema)))
    return constraint.try_accept(list(text.encode())) and constraint.allowed()[256]


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (RECORD | {"propertyNames": {"type": "string"}}, '{"a": 1}', '{"a": ""}'),
        (RECORD | {"propertyNames": {"pattern": ".*", "title": "Key"}}, '{"a": 1}', '{"a": ""}'),
        (of(dict[Path, int]), '{"/a": 1}', "[]"),
        (of(list[pydantic.UUID4]), f"[{V4}]", f"[{V1}]"),
        (of(Path), '"/a b"', "1"),
        (of(pydantic.SecretStr), '"a"', "1"),
        (of(uuid.UUID), V1, '"a"'),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"', "1"),
        ({"type": "string", "uniqueItems": True, "propertyNames": {"pattern": "b"}}, '"a"', "1"),
        (LIST | {"uniqueItems": False, "unevaluatedItems": False}, "[1, 1]", '[""]'),
        (LIST | {"uniqueItems": True, "maxItems": 1}, "[1]", "[1, 1]"),
        (CLOSED | {"unevaluatedProperties": False, "maxProperties": 1}, '{"a": 1}', '{"b": 1}'),
        (CLOSED | {"if": {"required": ["a"]}, "dependentRequired": {"a": []}, "$dynamicAnchor": "a"}, "{}", "1"),
        ({"$defs": {"format": {"type": "string", "format": "path"}}, "$ref": "#/$defs/format"}, '"a"', "1"),
        ({"properties": {"not": False, "if": {"type": "integer"}}}, '{"if": 1}', '{"if": ""}'),
        ({"const": {"format": "path"}}, '{"format": "path"}', "{}"),
    ],
)
def test_an_idle_keyword_is_accepted_and_the_rest_still_holds(schema, good, bad):
    assert allows(schema, good)
    assert not allows(schema, bad)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (of(set[int]), "uniqueItems"),
        (of(dict[Literal["a", "b"], int]), "propertyNames"),
        (of(dict[Annotated[str, pydantic.Field(min_length=1)], int]), "propertyNames"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "then"),
    ],
)
def test_a_keyword_that_we_cannot_enforce_is_refused_by_name(schema, keyword):
    with pytest.raises(GrammarError, match=f'"{keyword}"'):
        allows(schema, "1")
