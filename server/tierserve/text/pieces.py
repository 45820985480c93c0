"""The typed pieces that an answer streams as. No piece's text is empty."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    """All the reasoning comes before any other piece."""

    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # among the answer's calls
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """Part of a call's arguments. The parts directly follow their `CallStart`, and join to a JSON object."""

    index: int
    text: str


Piece = Reasoning | Text | CallStart | Arguments
