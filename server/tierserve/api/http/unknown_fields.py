"""Tells the caller and the operator about fields that were accepted but not read."""

import logging
from collections.abc import Iterable
from urllib.parse import quote

from tierserve.serving.fields import QUOTED_LENGTH, UnknownField

log = logging.getLogger("tierserve.api")

HEADER = "x-tierserve-ignored-fields"
MAX_NAMED = 16  # in one response
MAX_LOGGED = 256  # while the server runs


class UnknownFields:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def report(self, fields: Iterable[UnknownField]) -> str:
        """Gives the header's value, which is empty if there are none. Each name is logged the first time."""
        entries: dict[str, str] = {}
        for field in fields:
            name = field.parent + quote(field.name[:QUOTED_LENGTH], safe="")[:QUOTED_LENGTH]
            if name in entries:
                continue
            if len(entries) == MAX_NAMED:
                return ", ".join([*entries.values(), "..."])
            nearest = field.nearest()
            entries[name] = f"{name}; nearest={nearest}" if nearest else name
            self._log(name, nearest)
        return ", ".join(entries.values())

    def _log(self, name: str, nearest: str | None) -> None:
        if name in self._logged or len(self._logged) >= MAX_LOGGED:
            return
        self._logged.add(name)
        hint = f" The nearest known field is {nearest}." if nearest else ""
        log.warning("Ignoring the unknown field %s in requests.%s", name, hint)
        if len(self._logged) == MAX_LOGGED:
            log.warning("No more unknown fields will be logged. The header %s still names them.", HEADER)
