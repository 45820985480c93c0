"""Keeps the system messages that a chat template would silently drop.

Many templates read only the first, while agent frameworks send several, and add more in mid-conversation.
"""

from functools import cached_property
from itertools import groupby
from typing import Any

from tierserve.errors import InvalidRequest
from tierserve.text.chat import ChatTemplate

Message = dict[str, Any]


class SystemMessages:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def fitted(self, messages: list[Message]) -> list[Message]:
        """Rewrites the messages so that the template drops none.

        A later system message becomes user text where it stands, so that the prefix before it stays cached.
        """
        if self._loses_first:
            return _as_user(messages)
        count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
        leading, rest = messages[:count], messages[count:]
        if count > 1 and self._loses_second:
            leading = [_joined("system", leading)]
        return leading + (_as_user(rest) if self._loses_later else rest)

    @cached_property
    def _loses_first(self) -> bool:
        return self._loses("system", "user")

    @cached_property
    def _loses_second(self) -> bool:
        return self._loses("system", "system", "user")

    @cached_property
    def _loses_later(self) -> bool:
        return self._loses("user", "assistant", "system", "user")

    def _loses(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"probe{index}"} for index, role in enumerate(roles)]
        try:
            text = self._template.render(messages)
        except InvalidRequest:  # a refusal reaches the caller, so nothing is lost
            return False
        return any(message["content"] not in text for message in messages if message["role"] == "system")


def _as_user(messages: list[Message]) -> list[Message]:
    """Merges each system message with the user messages beside it, since some templates need alternating roles."""
    turns = list[Message]()
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        turns += [_joined("user", run)] if any(message["role"] == "system" for message in run) else run
    return turns


def _joined(role: str, messages: list[Message]) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}
