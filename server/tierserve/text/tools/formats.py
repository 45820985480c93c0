"""How each family writes a call. The prompt, the grammar and the parser all read this one table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tierserve.text.tools.calls import ToolCall


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is `{"name": ..., "arguments": {...}}` between two markers, unless a field says otherwise."""

    opening: str
    closing: str = ""
    padding: str = ""  # inside the markers, and between two calls
    listed: bool = False  # one pair of markers holds a JSON list of all the calls
    unmarked: bool = False  # the model mostly leaves the opening out, so only an answer's start can be a call
    arguments_key: str = "arguments"
    divider: str = ""  # a call is its name, this marker and its arguments, with no object around them
    id_marker: str = ""  # it may come before the divider, with an id of the model's own
    tools_in: Literal["variable", "system_field", "instructions"] = "variable"
    one_call_a_turn: bool = False  # the template refuses more in a message
    mistral_turns: bool = False  # the template wants ids of nine characters, and no user right after a result

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opening, self.closing, self.divider, self.id_marker) if marker]

    def head(self, name: str) -> str:
        """What comes before a call's arguments."""
        return name + self.divider if self.divider else f'{{"name": "{name}", "{self.arguments_key}": '

    @property
    def foot(self) -> str:
        return "" if self.divider else "}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        bodies = [self.head(call.name) + call.arguments + self.foot for call in calls]
        if self.listed:
            bodies = [f"[{', '.join(bodies)}]"]
        return self.padding.join(self.padding.join([self.opening, body, self.closing]) for body in bodies)


HERMES = CallFormat(opening="<tool_call>", closing="</tool_call>", padding="\n")
LLAMA = CallFormat(opening="<|python_tag|>", unmarked=True, arguments_key="parameters", one_call_a_turn=True)
MISTRAL_LIST = CallFormat(opening="[TOOL_CALLS]", listed=True, mistral_turns=True)
MISTRAL_ARGS = CallFormat(opening="[TOOL_CALLS]", divider="[ARGS]", id_marker="[CALL_ID]", mistral_turns=True)
PHI = CallFormat(opening="<|tool_call|>", closing="<|/tool_call|>", listed=True, tools_in="system_field")
# For templates that know nothing of tools. It is the form that SmolLM2 was tuned on.
PLAIN = CallFormat(opening="<tool_call>", closing="</tool_call>", listed=True, tools_in="instructions")

# The first pattern that a template has gives its format.
_TEMPLATE_PATTERNS = [
    (r"<function=|<arg_key>", PLAIN),  # these templates ask for arguments in XML, which we do not read
    (r"\[ARGS\]", MISTRAL_ARGS),
    (r"\[TOOL_CALLS\]", MISTRAL_LIST),
    (r"<\|/tool\|>", PHI),
    (r"<tool_call>", HERMES),
    (r"<\|start_header_id\|>ipython", LLAMA),
]


def format_of(template: str) -> CallFormat:
    if "tools" not in template:
        return PLAIN
    return next((form for pattern, form in _TEMPLATE_PATTERNS if re.search(pattern, template)), PLAIN)
