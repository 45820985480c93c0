"""Tools and their calls, as plain types that every protocol converts to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tierserve.errors import InvalidRequest

# Templates and grammars write a name without escaping it.
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema; empty for no arguments
    strict: bool = False  # its arguments follow the schema even when the call is the model's own choice

    @property
    def function(self) -> dict[str, Any]:
        """As chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description, "parameters": parameters}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # exactly one call, of this tool, whatever the mode
    parallel: bool = True  # whether an answer may have several calls

    @property
    def forced(self) -> bool:
        return self.mode == "required" or self.name is not None


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object, as text


def offered_tools(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    """The tools that the model is shown. It raises if their names are invalid, or they cannot satisfy the choice."""
    names = set[str]()
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            message = f"The tool name {tool.name[:140]!r} must be 1 to 128 letters, digits or any of _ . : / -"
            raise InvalidRequest(message, "tools")
        if tool.name in names:
            raise InvalidRequest(f"Two tools are named {tool.name}: give each a name of its own.", "tools")
        names.add(tool.name)
    if choice.forced and not tools:
        raise InvalidRequest("tool_choice asks for a call, but the request has no tools.", "tool_choice")
    if choice.name is not None and choice.name not in names:
        known = ", ".join(tool.name for tool in tools[:20])
        raise InvalidRequest(f"tool_choice names {choice.name[:140]!r}, but the tools are: {known}.", "tool_choice")
    return tools if choice.forced or choice.mode == "auto" else ()
