"""Puts tools, calls and results into the shape that a model's chat template can show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain, count, groupby
from typing import Any, NamedTuple

from tierserve.errors import InvalidRequest
from tierserve.text.tools.calls import Tool, ToolCall
from tierserve.text.tools.formats import CallFormat, format_of

Message = dict[str, Any]

INSTRUCTIONS = """\
You can call these tools:
<tools>{tools}</tools>

To call tools, reply in exactly this form, with one entry for each call:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
Once you have the results, or if no tool is needed, answer in plain words."""
# Results have no tag of their own, because a small model that is shown a second tag writes its calls in that one.
RESULT = "The tool {name} returned: {content}"


class TemplateInput(NamedTuple):
    """What to render the chat template with."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]


def arrange(given: Sequence[Mapping[str, Any]], tools: Sequence[Tool], template: str) -> TemplateInput:
    messages, form = _results_in_call_order(_checked(given)), format_of(template)
    plain = form.tools_in == "instructions"
    if form.one_call_a_turn:
        messages = list(_one_call_a_turn(messages))
    if form.mistral_turns:
        messages = _mistral_turns(messages)
    as_text = plain or "tool_calls" not in template
    messages = [_with_calls(message, form, as_text) if "tool_calls" in message else message for message in messages]
    if plain:
        messages = _results_as_text(messages)
    if not tools:
        return TemplateInput(messages, None, {})

    described = [{"type": "function", "function": tool.function} for tool in tools]
    if plain:
        _add_instructions(messages, INSTRUCTIONS.format(tools=json.dumps(described, ensure_ascii=False)), template)
    elif form.tools_in == "system_field":
        _system_message(messages)["tools"] = json.dumps([tool.function for tool in tools], ensure_ascii=False)
    else:
        return TemplateInput(messages, described, {"xml_tools": described} if "xml_tools" in template else {})
    return TemplateInput(messages, None, {})


def _checked(given: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies, in which each result has its tool's name, and only a message with calls has `tool_calls`."""
    messages, names = [dict(message) for message in given], dict[str, str]()
    for message in messages:
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [call._replace(arguments=call.arguments.strip() or "{}") for call in calls]
            names |= {call.id: call.name for call in calls}
        if message["role"] == "tool":
            if (id := message.get("tool_call_id")) not in names:
                problem = f"The tool result with the id {str(id)[:100]!r} matches no earlier tool call"
                raise InvalidRequest(f"{problem}: send the assistant's call before its result.", "messages")
            message["name"] = names[id]
    return messages


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Consecutive results go in the order of their calls, since most templates show no ids."""
    ordered, places, place = list[Message](), dict[str, int](), count()
    for results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if results:
            run.sort(key=lambda result: places[result["tool_call_id"]])
        places |= {call.id: next(place) for message in run for call in message.get("tool_calls", ())}
        ordered += run
    return ordered


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call of a message gets a turn of its own, and its result follows it."""
    later = dict[str, list[Message]]()  # turns whose results have yet to come, by their call's id
    for message in messages:
        if message["role"] == "tool":
            yield from later.pop(message["tool_call_id"], ())
        else:
            yield from chain(*later.values())
            later = {}
            for call in message.get("tool_calls", ()):
                later.setdefault(call.id, []).append({**message, "tool_calls": [call]})
        if "tool_calls" not in message:
            yield message
    yield from chain(*later.values())


def _mistral_turns(messages: list[Message]) -> list[Message]:
    def short(id: str) -> str:
        return id if len(id) == 9 and id.isalnum() else sha256(id.encode(errors="replace")).hexdigest()[:9]

    turns = list[Message]()
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [call._replace(id=short(call.id)) for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = short(message["tool_call_id"])
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1]["content"] += "\n\n" + message["content"]
        else:
            turns.append(message)
    return turns


def _with_calls(message: Message, form: CallFormat, as_text: bool) -> Message:
    calls: list[ToolCall] = message.pop("tool_calls")
    if as_text:
        return {**message, "content": "\n".join(filter(None, [message["content"], form.write(calls)]))}
    entries = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _parsed_arguments(call.arguments)},
        }
        for call in calls
    ]
    return {**message, "tool_calls": entries}


def _parsed_arguments(arguments: str) -> object:
    """Templates expect an object. What a client sends back need not be one, and is then shown as it stands."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # a model may write half of an escaped surrogate pair
    except (ValueError, RecursionError):
        return arguments
    return value


def _results_as_text(messages: list[Message]) -> list[Message]:
    """Turns results into user text, merged with adjacent user turns, since some templates need alternating roles."""
    turns, after_result = list[Message](), False
    for message in messages:
        result = message["role"] == "tool"
        turn = {"role": "user", "content": RESULT.format_map(message)} if result else message
        if (result or after_result) and turn["role"] == turns[-1]["role"] == "user":
            turns[-1]["content"] += "\n\n" + turn["content"]
        else:
            turns.append(turn)
        after_result = result
    return turns


def _add_instructions(messages: list[Message], instructions: str, template: str) -> None:
    """They go in the system message, or in the first user message if the template refuses or drops that role."""
    has_system = "system" in template and "System role not supported" not in template
    user = next((message for message in messages if message["role"] == "user"), None)
    if has_system or user is None:
        system = _system_message(messages)
        system["content"] = "\n\n".join(filter(None, [system["content"], instructions]))
    else:
        user["content"] = f"{instructions}\n\n{user['content']}"


def _system_message(messages: list[Message]) -> Message:
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    return messages[0]
