"""The form that an answer must have, in each of the ways that OpenAI, vLLM and llama.cpp spell it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field, model_validator

from tierserve.errors import InvalidRequest
from tierserve.serving import json_size
from tierserve.serving.fields import FAIL_FAST, Fields
from tierserve.text.grammars import AnswerFormat

ANY_OBJECT = {"type": "object"}
WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def _parsed(value: object) -> object:
    """vLLM also takes a schema as JSON text."""
    if not isinstance(value, str):
        return value
    json_size.check_size([value.encode(errors="replace")], "the schema")
    try:
        return orjson.loads(value)
    except (ValueError, RecursionError):
        raise ValueError("Input should be a JSON schema, as an object or as its JSON text") from None


Schema = Annotated[dict[str, Any], BeforeValidator(_parsed)]
Choices = Annotated[list[str], FAIL_FAST, Field(min_length=1)]


class NamedSchema(Fields):
    silently_ignored = frozenset({"name", "description", "strict"})  # every schema is enforced

    definition: Schema = Field({}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, data: object) -> object:
        """Takes a schema that was given without its wrapper."""
        bare = isinstance(data, dict) and "schema" not in data and data.keys() - WRAPPER_KEYS
        return {"schema": data} if bare else data


class ResponseFormat(Fields):
    """Chat wraps the schema in `json_schema`. Responses and Messages put it beside `type`."""

    silently_ignored = NamedSchema.silently_ignored

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Schema | None = Field(None, alias="schema")

    def formats(self, param: str) -> Iterator[AnswerFormat]:
        schemas = [] if self.definition is None else [self.definition]
        if self.json_schema and (self.json_schema.definition or not schemas):
            schemas.append(self.json_schema.definition)
        if self.type == "json_schema" and not schemas:
            raise InvalidRequest(f'A {param} of type json_schema needs a "schema".', param)
        if self.type == "text" and schemas:
            raise InvalidRequest(f"A {param} with a schema needs the type json_schema.", param)
        for schema in schemas or [ANY_OBJECT] * (self.type == "json_object"):
            yield AnswerFormat("json", schema, param)


class StructuredOutputs(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }
    silently_ignored = frozenset({"disable_any_whitespace", "disable_fallback"})

    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = Field(None, description="In Lark or GBNF.")

    def formats(self, param: str) -> list[AnswerFormat]:
        given = _given(
            AnswerFormat("json", self.definition, param),
            AnswerFormat("json", ANY_OBJECT if self.json_object else None, param),
            AnswerFormat("regex", self.regex, param),
            AnswerFormat("choice", self.choice, param),
            AnswerFormat("grammar", self.grammar, param),
        )
        if len(given) != 1:
            raise InvalidRequest(f"{param} needs exactly one of json, json_object, regex, choice and grammar.", param)
        return given


class StructuredOutputOptions(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: NamedSchema | None = None
    grammar: str | None = None

    def answer_format(self) -> AnswerFormat | None:
        first, second, *_ = *self.formats(), None, None
        if first and second:
            message = f"{first.param} and {second.param} each give the answer's form: leave one out."
            raise InvalidRequest(message, first.param)
        return first

    def formats(self) -> Iterator[AnswerFormat]:
        """Every format that the request gives. A protocol that has a field of its own for this overrides it."""
        if self.response_format:
            yield from self.response_format.formats("response_format")
        if self.structured_outputs:
            yield from self.structured_outputs.formats("structured_outputs")
        yield from _given(
            AnswerFormat("json", self.guided_json, "guided_json"),
            AnswerFormat("regex", self.guided_regex, "guided_regex"),
            AnswerFormat("choice", self.guided_choice, "guided_choice"),
            AnswerFormat("grammar", self.guided_grammar, "guided_grammar"),
            AnswerFormat("json", self.json_schema and self.json_schema.definition, "json_schema"),
            AnswerFormat("grammar", self.grammar or None, "grammar"),
        )


def _given(*formats: AnswerFormat) -> list[AnswerFormat]:
    return [form for form in formats if form.value is not None]
