"""Finds the key or column that holds a record's text or conversation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierserve_train.data.errors import DataError

TEXT, MESSAGES = "text", "messages"
CHAT_COLUMNS = ("tools", "chat_template_kwargs")  # read beside a conversation, as in a request

Record = tuple[str, str, Mapping[str, Any]]  # its place, the column to read, and its values


@dataclass
class Columns:
    """Takes no column under another name, since a wrong guess would show only after training."""

    named: str | None = None  # by --text-field
    notes: dict[str, None] = field(default_factory=dict)  # what the user should hear, once each

    def candidates(self, names: Sequence[str]) -> list[str]:
        if self.named in names:
            return [name for name in names if name == self.named]
        wanted = (folded(self.named),) if self.named else (TEXT, MESSAGES)
        return [name for name in names if folded(name) in wanted]

    def choose(self, names: Sequence[str], place: str) -> str:
        found = self.candidates(names)
        if len(found) > 1 and found.count(TEXT) == 1 and not self.named:  # the first release read such a file so
            other = next(name for name in found if name != TEXT)
            self.notes[f"Reading the column 'text'. For the one beside it, give --text-field {other}."] = None
            return TEXT
        if len(found) > 1:
            fix = "Name one with --text-field" if len(set(found)) > 1 else "Rename one"
            raise DataError(f"{place}: several columns may hold the text: {_listed(found)}. {fix}.")
        if not found:
            raise self.missing(names, place)
        return found[0]

    def missing(self, names: Sequence[str], place: str) -> DataError:
        wanted = repr(self.named) if self.named else f"{TEXT!r} or {MESSAGES!r}"
        return DataError(f"{place}: there is no column {wanted} among {_listed(names)}. Name one with --text-field.")


Reader = Callable[[Path, Columns], Iterator[Record]]


def folded(name: str) -> str:
    return name.strip().casefold()


def _listed(names: Sequence[str]) -> str:
    return "[" + ", ".join([repr(name[:40]) for name in names[:30]] + ["..."] * (len(names) > 30)) + "]"
