"""How a model marks its reasoning, and what a request's effort means to its template."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from tierserve.model.model import Vocabulary
from tierserve.scheduling.messages import Thinking

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# The most tokens of thinking, where the template has no levels of its own.
EFFORT_TOKENS: dict[Effort | None, int] = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
# Added to reasoning that is cut short. Without it, a model reasons on in its answer, which takes far longer.
OUT_OF_TIME_NOTE = "\n\nI am out of time, so I will give only the final answer."
_SWITCH = re.compile(r"\benable_thinking\b|(?<=if )thinking\b|\bthinking(?= is )")


class _Style(NamedTuple):
    opening: str
    closing: str
    before: str = ""  # what the model writes before the closing marker...
    after: str = ""  # ...and after it


_STYLES = [_Style("<think>", "</think>", "\n", "\n\n"), _Style("[THINK]", "[/THINK]")]


class ReasoningFormat:
    """One model's reasoning markers and template variables. `encode` gives the ids of a marker."""

    def __init__(self, vocabulary: Vocabulary, template: str, encode: Callable[[str], list[int]]) -> None:
        self._encode, self._switches = encode, set(_SWITCH.findall(template))
        self._has_levels = "reasoning_effort" in template
        named = [style for style in _STYLES if style.opening in template or style.closing in template]
        known = [style for style in _STYLES if vocabulary.tokenizer.token_to_id(style.closing) is not None]
        self._style = next(iter(named + known), None)
        self.markers = [self._style.opening, self._style.closing] if self._style else []

    def variables(self, effort: Effort | None, max_tokens: int | None) -> dict[str, Any]:
        if effort is None and max_tokens is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none" and max_tokens != 0)
        return variables | ({"reasoning_effort": effort} if effort and self._has_levels else {})

    def thinking(self, prompt: str, continued: str, effort: Effort | None, max_tokens: int | None) -> Thinking | None:
        """None if the answer to this prompt cannot have reasoning."""
        if not (style := self._style):
            return None
        end = prompt.rstrip()
        begun = end.endswith(style.opening) or (continued.lstrip().startswith(style.opening))
        if end.endswith(style.closing) or style.closing in continued or (continued.strip() and not begun):
            return None
        if max_tokens is None and (effort == "none" or not self._has_levels):
            max_tokens = EFFORT_TOKENS.get(effort)
        return Thinking(
            opening=style.opening,
            closing=style.closing,
            begun=begun,
            opening_ids=self._encode(style.opening),
            closing_ids=self._encode(style.before) + self._encode(style.closing),
            gap_ids=self._encode(style.after),
            out_of_time_ids=self._encode(OUT_OF_TIME_NOTE),
            max_tokens=max_tokens,
        )
