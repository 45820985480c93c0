"""The grammar of an answer that has calls in it, for any format in formats.py."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tierserve.engine.grammar import GrammarError
from tierserve.errors import InvalidRequest
from tierserve.text.grammars import AnswerFormat, GrammarCompiler, GrammarSource, SlowGrammar, check_size, lark, literal
from tierserve.text.tools.calls import Tool, ToolChoice
from tierserve.text.tools.formats import CallFormat

_ALL_SCHEMAS = "The set of schemas in tools"
_ANY = "(?s:.*)"
_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


class CallGrammars:
    """`ids` has the markers that are one token. A grammar cannot match a special token by its text."""

    def __init__(self, form: CallFormat, ids: Mapping[str, int], compiler: GrammarCompiler) -> None:
        self._form, self._ids, self._compiler = form, ids, compiler

    def grammar(self, tools: Sequence[Tool], choice: ToolChoice, answer: str | None) -> str:
        """`answer` is the grammar of an answer that makes no call. Without one, that is free text."""
        tools = [tool for tool in tools if choice.name in (None, tool.name)]
        schemas = [_arguments(tool) if tool.strict or choice.forced else {"type": "object"} for tool in tools]
        check_size(schemas, _ALL_SCHEMAS, "tools")
        # Each schema is a grammar of its own, so that its references start from its own root.
        subjects = [f"The schema in the tool {tool.name}" for tool in tools]
        sources = map(GrammarSource.of, [AnswerFormat("json", schema, "tools") for schema in schemas], subjects)
        each = self._compiler.translate(sources, _ALL_SCHEMAS, "tools")
        parts = {f"arguments{index}": part for index, part in enumerate(each)}
        if choice.forced:
            rules = ["start: opening calls"]
        elif answer:
            rules, parts["answer"] = ["start: @answer | opening calls"], answer
        else:
            rules = self._text_then_calls()
        rules += self._calls(tools, several=choice.parallel and choice.name is None)
        grammar = lark("\n".join(rules), parts)
        try:
            self._compiler.check(grammar, _ALL_SCHEMAS, "tools")
        except GrammarError as error:
            if not isinstance(error, SlowGrammar):
                self._compiler.check_each(dict(zip(each, subjects, strict=True)), "tools")
            raise
        return grammar

    def _text_then_calls(self) -> list[str]:
        opening = re.escape(self._form.opening).replace("/", r"\/").replace(r"\<", "<")
        text = f"TEXT: /{_ANY}/ & ~/{_ANY}{opening}{_ANY}/"
        if self._form.unmarked:
            return ["start: TEXT | opening calls", rf"{text} & ~/[\s\x1c-\x1f]*\{{{_ANY}/"]
        if self._form.opening in self._ids:
            return ["start: TEXT? (opening calls)?", text]
        return ["start: TEXT? | lead calls", text, f"lead[lazy]: /{_ANY}{opening}/"]

    def _calls(self, tools: Sequence[Tool], *, several: bool) -> list[str]:
        form = self._form
        opening, closing, pad = self._marker(form.opening), self._marker(form.closing), self._marker(form.padding)
        if form.listed:  # a SentencePiece model writes a space after the marker
            calls = f"""" "? {pad} "[" call {'(", " call)*' * several} "]" {pad} {closing}"""
        elif form.unmarked:
            calls = "call" + ' ("; " call)*' * several
        else:
            calls = f"{pad} call {pad} {closing}" + f" ({pad} opening {pad} call {pad} {closing})*" * several
        each = [f"{self._head(tool.name)} @arguments{i} {self._marker(form.foot)}" for i, tool in enumerate(tools)]
        if form.unmarked:
            opening = f"{opening}?"
        return [f"opening: {opening}", f"calls: {calls}", f"call: {' | '.join(each)}"]

    def _head(self, name: str) -> str:
        form = self._form
        if not form.divider:  # the lexer never goes back, so the brace that may also start a JSON answer stands alone
            return '"{" ' + literal(form.head(name)[1:])
        own_id = f"({self._marker(form.id_marker)} /[A-Za-z0-9]{{9}}/)?" if form.id_marker in self._ids else ""
        return f"{literal(name)} {own_id} {self._marker(form.divider)}"

    def _marker(self, text: str) -> str:
        return f"<[{self._ids[text]}]>" if text in self._ids else literal(text) if text else ""


def _arguments(tool: Tool) -> dict[str, Any]:
    """The tool's schema, narrowed to an object. If it lists its properties, no others are allowed."""
    schema = {"type": "object", **tool.function["parameters"]}
    if "object" not in (schema["type"] if isinstance(schema["type"], list) else [schema["type"]]):
        raise InvalidRequest(f'The schema in the tool {tool.name} must have "type": "object".', "tools")
    named, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(named, dict) and isinstance(required, list) and all(str(key) in named for key in required)
    if listed and not schema.keys() & _MORE_PROPERTIES:
        schema["additionalProperties"] = False
    return schema | {"type": "object"}
