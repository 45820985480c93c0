"""An answer as a stream of typed events: blocks of reasoning, text or a tool call open, grow and close."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tierserve.text.answer import Answer
from tierserve.text.pieces import Arguments, CallStart, Piece, Reasoning, Text

BlockKind = Literal["reasoning", "text", "call"]

_KINDS: dict[type[Piece], BlockKind] = {Reasoning: "reasoning", Text: "text", CallStart: "call", Arguments: "call"}


def pieces_between(answer: Answer, start: int, stop: int, *, last: bool) -> Sequence[Piece]:
    """The pieces that a range of tokens produced. The `last` range also has what was held back until the end."""
    if answer.pieces is None:
        text = "".join(answer.texts[start:stop]) + (answer.tail if last else "")
        return [Text(text)] if text else []
    first, end = (answer.piece_ends[position - 1] if position else 0 for position in (start, stop))
    return answer.pieces[first : None if last else end]


@dataclass
class AnswerBlock:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool
    parts: list[str] = field(default_factory=list)
    cut_short: bool = False  # by the length or the deadline

    @property
    def text(self) -> str:
        """A call's text is its arguments."""
        return "".join(self.parts)


class Opened(NamedTuple):
    block: AnswerBlock


class Delta(NamedTuple):
    block: AnswerBlock
    text: str
    tier: int


class Closed(NamedTuple):
    block: AnswerBlock


Event = Opened | Delta | Closed


class EventReader:
    """Reads one answer as events. One block is open at a time, and even an empty answer has one."""

    def __init__(self, answer: Answer) -> None:
        self.blocks: list[AnswerBlock] = []
        self.done = False
        self._answer = answer
        self._read = 0

    def read(self, most: int) -> Iterator[Event]:
        """The events of the tokens that have come since the last call, until about `most` have been given."""
        answer, given = self._answer, 0
        while self._read < len(answer.ids) and given < most:
            position, self._read = self._read, self._read + 1
            for piece in pieces_between(answer, position, position + 1, last=False):
                given += 1
                yield from self._add(piece, answer.tiers[position])
        if answer.end and self._read == len(answer.ids) and not self.done:
            yield from self._finish()

    def read_whole(self) -> list[AnswerBlock]:
        """All the blocks of an answer that has ended. Use either this or `read`."""
        self._read = len(self._answer.ids)
        for piece in pieces_between(self._answer, 0, self._read, last=False):
            list(self._add(piece, self._answer.tier))
        list(self._finish())
        return self.blocks

    def _add(self, piece: Piece, tier: int) -> Iterator[Event]:
        if isinstance(piece, CallStart):
            yield from self._open(AnswerBlock(len(self.blocks), "call", piece.id, piece.name))
            return
        kind = _KINDS[type(piece)]
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(AnswerBlock(len(self.blocks), kind))
        self.blocks[-1].parts.append(piece.text)
        yield Delta(self.blocks[-1], piece.text, tier)

    def _open(self, block: AnswerBlock) -> Iterator[Event]:
        if self.blocks:
            yield Closed(self.blocks[-1])
        self.blocks.append(block)
        yield Opened(block)

    def _finish(self) -> Iterator[Event]:
        answer, self.done = self._answer, True
        for piece in pieces_between(answer, self._read, self._read, last=True):
            yield from self._add(piece, answer.tier)
        if not self.blocks:
            yield from self._open(AnswerBlock(0, "text"))
        self.blocks[-1].cut_short = answer.finish_reason == "length"
        yield Closed(self.blocks[-1])
