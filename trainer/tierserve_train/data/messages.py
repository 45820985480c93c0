"""From a record to a conversation, in the shape that the server gives a request's messages."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tierserve.text.tools.calls import Tool, ToolCall
from tierserve_train.data.errors import DataError

# By OpenAI's names, and by ShareGPT's.
ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "human": "user", "gpt": "assistant"}


class Conversation(NamedTuple):
    place: str
    turns: list[dict[str, Any]]
    answers: list[int]  # the turns to learn from
    tools: list[Tool]
    variables: dict[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(turn["content"] for turn in self.turns)


class _Malformed(Exception):
    pass


def read_conversation(place: str, column: str, record: Mapping[str, Any]) -> Conversation | None:
    """None if a prompt's text is null."""
    where = place
    try:
        messages, tools = _parsed(record[column], list, column), _parsed(record.get("tools"), list, "tools")
        variables = _parsed(record.get("chat_template_kwargs"), dict, "chat_template_kwargs")
        json.dumps([messages, tools, variables], ensure_ascii=False, default=str).encode()
        offered, turns, answers = list(map(_tool, tools)), [], []
        for index, message in enumerate(messages):
            where = f"{place}, message {index + 1}"
            if not (turn := _turn(message)):
                return None
            turns.append(turn)
            # An opening greeting answers no prompt, and an empty turn would teach the model to say nothing.
            is_answer = turn["role"] == "assistant" and index and (turn["content"].strip() or "tool_calls" in turn)
            if is_answer and _weight(message):
                answers.append(index)
    except _Malformed as error:
        raise DataError(f"{where}: {error}. Fix or remove the record.") from None
    except UnicodeEncodeError:
        raise DataError(f"{place}: {column!r} holds half of a surrogate pair. Fix or remove the record.") from None
    return Conversation(place, turns, answers, offered, variables)


def _parsed(value: object, expected: type, name: str) -> Any:
    """A table has to keep a list or an object as JSON text."""
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except ValueError as error:
            raise _Malformed(f"{name!r} is a string, but not valid JSON ({error})") from None
    if value is None or value == "":
        return expected()
    if not isinstance(value, expected):
        raise _Malformed(f"{name!r} must be {'a list' if expected is list else 'an object'}, not {value!r:.60}")
    return value


def _fields(value: object, example: str) -> dict[str, Any]:
    """Parquet gives every object the keys of all the others, as nulls."""
    if not isinstance(value, dict):
        raise _Malformed(f"{value!r:.60} must be an object like {example}")
    return {key: item for key, item in value.items() if item is not None}


def _string(fields: Mapping[str, Any], *names: str) -> str:
    name = next((name for name in names if name in fields), names[0])
    if not isinstance(value := fields.get(name, ""), str):
        raise _Malformed(f"{name!r} must be a string, not {value!r:.60}")
    return value


def _turn(given: Any) -> dict[str, Any] | None:
    message = _fields(given, '{"role": "user", "content": "..."}')
    stated = _string(message, "role", "from")
    if not (role := ROLES.get(stated.strip().lower())):
        raise _Malformed(f"its 'role' must be system, user, assistant or tool, not {stated!r:.60}")
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(map(_text_part, parts))
    calls = list(map(_call, _parsed(message.get("tool_calls"), list, "tool_calls")))
    if "function_call" in message or (calls and role != "assistant"):
        raise _Malformed("a call belongs in the 'tool_calls' of an assistant's message")
    if not (calls or "content" in given or "value" in given):
        raise _Malformed("it has no 'content'")
    if role != "assistant" and not ("content" in message or "value" in message):
        return None
    optional = {
        "name": _string(message, "name"),
        "reasoning_content": _string(message, "reasoning_content", "reasoning", "thinking"),
        "tool_calls": calls,
    }
    turn = {"role": role, "content": _string(message, "content", "value")}
    result = {"tool_call_id": _string(message, "tool_call_id")} if role == "tool" else {}
    return turn | result | {name: value for name, value in optional.items() if value}


def _text_part(given: object) -> str:
    part = _fields(given, '{"type": "text", "text": "..."}')
    if part.get("type") != "text":
        raise _Malformed(f"the model reads only text, and this has a part of the type {part.get('type')!r:.60}")
    return _string(part, "text")


def _function(given: object) -> dict[str, Any]:
    example = '{"type": "function", "function": {"name": "..."}}'
    function = _fields(_fields(given, example).get("function", given), example)
    if not _string(function, "name"):
        raise _Malformed(f"a tool or a call has no name, as in {example}")
    return function


def _call(given: Any) -> ToolCall:
    function = _function(given)
    arguments = function.get("arguments", "{}")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(str(given.get("id") or ""), function["name"], text)


def _tool(given: object) -> Tool:
    function = _function(given)
    parameters = _parsed(function.get("parameters"), dict, "parameters")
    return Tool(function["name"], _string(function, "description"), parameters)


def _weight(message: Mapping[str, Any]) -> bool:
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise _Malformed(f"its 'weight' must be 0 or 1, not {weight!r:.60}")
    return weight != 0
