"""Takes out of a JSON schema the keywords that rule nothing out, which the grammar's compiler would refuse."""

import re
from typing import Any

ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
_DATA = ("const", "enum", *_ANNOTATIONS)  # their values are not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_ONLY_FOR = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def drop_redundant_keywords(schema: object) -> None:
    """Works in place, and without recursion, since a schema may be deep."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            _spell_out_uuid(node)
            if isinstance(options := node.get("anyOf"), list):  # zod writes an optional value with one that never fits
                node["anyOf"] = [option for option in options if option != {"not": {}}] or options
            for keyword in [keyword for keyword in node if _is_redundant(keyword, node)]:
                del node[keyword]
            for keyword, value in node.items():
                if keyword not in _DATA:
                    pending += value.values() if keyword in _BY_NAME and isinstance(value, dict) else [value]


def _spell_out_uuid(schema: dict[str, Any]) -> None:
    """pydantic writes `uuid4`, and then checks the version."""
    if isinstance(name := schema.get("format"), str) and re.fullmatch("uuid[1-8]", name):
        schema.setdefault("pattern", _UUID.replace("VERSION", name[-1]))


def _is_redundant(keyword: str, schema: dict[str, Any]) -> bool:
    value, types = schema[keyword], schema.get("type")
    if any(keyword in _ONLY_FOR[kind] and isinstance(types, str | list) and kind not in types for kind in _ONLY_FOR):
        return True
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    names = schema.get("properties", {})
    match keyword:
        case "$dynamicAnchor" | "$recursiveAnchor":  # a reference to one is still refused
            return True
        case "format":  # by the standard, an annotation
            return isinstance(value, str) and value not in ENFORCED_FORMATS
        case "propertyNames":
            return _allows_all(value, type=("string", ["string"]), minLength=(0,), pattern=("", ".*", "^"))
        case "maxProperties":
            return closed and isinstance(names, dict) and type(value) is int and value >= len(names)
        case "unevaluatedProperties":
            return _allows_all(value) or "additionalProperties" in schema
        case "unevaluatedItems":
            return _allows_all(value) or isinstance(schema.get("items"), dict | bool)
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not":
            return value is False
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
    return False


def _allows_all(schema: object, **neutral: tuple[object, ...]) -> bool:
    """Whether a schema has only annotations, and keywords with one of their `neutral` values."""
    if not isinstance(schema, dict):
        return schema is True
    asked = (keyword for keyword in schema if not (keyword == "format" and _is_redundant(keyword, schema)))
    return all(keyword in _ANNOTATIONS or schema[keyword] in neutral.get(keyword, ()) for keyword in asked)
