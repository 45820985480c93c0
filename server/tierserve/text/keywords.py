"""Takes out of a JSON schema the keywords that rule nothing out, which the grammar's compiler would refuse."""

import re
from typing import Any

ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
_DATA = ("const", "enum", *_ANNOTATIONS)  # their values are not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def drop_idle_keywords(schema: object) -> None:
    """Works in place, and without recursion, since a schema may be deep."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            _spell_out_uuid(node)
            for keyword in [keyword for keyword in node if _is_idle(keyword, node)]:
                del node[keyword]
            for keyword, value in node.items():
                if keyword not in _DATA:
                    pending += value.values() if keyword in _BY_NAME and isinstance(value, dict) else [value]


def _spell_out_uuid(schema: dict[str, Any]) -> None:
    """pydantic writes `uuid4`, and then checks the version."""
    if isinstance(name := schema.get("format"), str) and re.fullmatch("uuid[1-8]", name):
        schema.setdefault("pattern", _UUID.replace("VERSION", name[-1]))


def _is_idle(keyword: str, schema: dict[str, Any]) -> bool:
    value = schema[keyword]
    match keyword:
        case "format":  # by the standard, an annotation
            return isinstance(value, str) and value not in ENFORCED_FORMATS
        case "propertyNames":
            return _allows_all(value, type="string", minLength=0)
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_all(value)
        case "uniqueItems" | "not":
            return value is False
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
    return False


def _allows_all(schema: object, **given: object) -> bool:
    """Whether a schema asks no more than is `given` anyway."""
    if not isinstance(schema, dict):
        return schema is True
    asked = (keyword for keyword in schema if not (keyword == "format" and _is_idle(keyword, schema)))
    return all(keyword in _ANNOTATIONS or (keyword, schema[keyword]) in given.items() for keyword in asked)
