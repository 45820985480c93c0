"""One answer, as the engine's tokens turn into its text."""

from itertools import groupby
from typing import Literal

from tierserve.scheduling.messages import CutReason, EndReason, Prefill, Request, Score, Token
from tierserve.text.detokenizer import StopChecker, Utf8Decoder
from tierserve.text.parser import AnswerParser
from tierserve.text.pieces import Arguments, CallStart, Piece, Reasoning, Text
from tierserve.text.prompt import Prompt
from tierserve.text.tools.calls import ToolCall


class Answer:
    """The output of one choice so far.

    The lists have an entry for each token and only grow, so a reader keeps just an index. They are parallel lists
    because an object for each token would keep the garbage collector busy.

    `texts` has the text that became safe to send with each token. Part of a character, or a possible start of a stop
    string, is held for a later token. `tail` is what was still held at the end.

    With a parser, `texts` and `tail` leave out reasoning and tool calls, and stop strings do not match in those.
    `pieces` then has the whole answer in order, its text included. It is None without a parser.
    """

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        spellings: list[bytes],
        stops: StopChecker,
        parser: AnswerParser | None = None,
        drops_space: bool = False,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.tier = request.max_tier  # the latest that the engine reported
        self.predicted = 0.0  # seconds from arrival to the end, as forecast at admission
        self.prefill: Prefill | None = None
        self.ids: list[int] = []
        self.tiers: list[int] = []
        self.scores: list[Score | None] = []
        self.texts: list[str] = []
        self.offsets: list[int] = []
        self.tail = ""
        self.pieces: list[Piece] | None = [] if parser else None
        self.piece_ends: list[int] = []  # with a parser, how many pieces there were after each token
        self.reasoning_tokens = 0  # including the markers around the reasoning
        self.thinking_cut: CutReason | None = None  # why the engine closed the thinking, if it did
        self.end: EndReason | None = None
        self.failure = ""  # the engine's message, if it ended in an error
        self.time_to_first_token = 0.0  # seconds from arrival
        self.elapsed = 0.0
        self._spellings = spellings
        self._decoder = Utf8Decoder()
        self._stops = stops
        self._parser = parser
        self._drops_space = drops_space  # the leading space with which SentencePiece marks the first word

    def begin(self, prefill: Prefill) -> None:
        self.prefill, self.tier = prefill, prefill.tier

    def add(self, token: Token, now: float) -> bool:
        """Returns whether the token completed a stop string. The engine does not check those, so abort it then."""
        spelling = b"" if token.id in self.request.stop_ids else self._spellings[token.id]
        if not self.ids:
            self.time_to_first_token = now - self.request.arrival
            spelling = spelling.removeprefix(b" ") if self._drops_space else spelling
        self.ids.append(token.id)
        self.tiers.append(token.tier)
        self.scores.append(token.score)
        self.tier = token.tier
        text, offset = self._decoder.push(spelling)
        if parser := self._parser:
            was_thinking, self.thinking_cut = parser.thinking, token.cut
            self.texts.append(self._add_pieces(parser.push(text)))
            self.piece_ends.append(len(self.pieces or ()))
            if was_thinking or parser.thinking:
                self.reasoning_tokens = len(self.ids)
        else:
            self.texts.append(self._stops.push(text, armed=len(self.ids) >= self.request.min_tokens))
        self.offsets.append(offset)
        return self._stops.found

    def finish(self, end: EndReason, now: float) -> None:
        self.end = end
        self.elapsed = now - self.request.arrival
        if not self.ids:
            self.time_to_first_token = self.elapsed
        if self._stops.found:
            return
        if self._parser:
            self.tail = self._add_pieces(self._parser.finish(self._decoder.rest()), last=True)
            self.end = "stop" if self._stops.found and end == "length" else end
        else:
            self.tail = self._stops.held + self._decoder.rest()

    def _add_pieces(self, pieces: list[Piece], *, last: bool = False) -> str:
        """Adds the pieces up to any stop string, and gives their text."""
        assert self.pieces is not None
        stops, released = self._stops, ""
        for piece in [*pieces, None] if last else pieces:
            if stops.found:
                break
            if isinstance(piece, Text):
                text, piece = stops.push(piece.text, armed=len(self.ids) >= self.request.min_tokens), None
            else:  # a stop string does not reach across a call
                text, stops.held = stops.held, ""
            if text:
                self.pieces.append(Text(text))
                released += text
            if piece:
                self.pieces.append(piece)
        return released

    @property
    def text(self) -> str:
        return "".join(self.texts) + self.tail

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self.pieces or () if isinstance(piece, Reasoning))

    @property
    def calls(self) -> list[ToolCall]:
        calls = list[tuple[CallStart, list[str]]]()
        for piece in self.pieces or ():
            if isinstance(piece, CallStart):
                calls.append((piece, []))
            elif isinstance(piece, Arguments):
                calls[-1][1].append(piece.text)
        return [ToolCall(start.id, start.name, "".join(arguments)) for start, arguments in calls]

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        if self.end != "stop":
            return "length"
        return "tool_calls" if self.pieces and self.calls else "stop"

    @property
    def stop_string(self) -> str | None:
        return self._stops.match

    @property
    def budget_met(self) -> bool | None:
        budget = self.request.budget
        return budget.met(self.time_to_first_token, self.elapsed, len(self.ids)) if budget else None

    @property
    def segments(self) -> list[tuple[int, int]]:
        """Each run of tokens that one tier wrote, as the tier and the count."""
        return [(tier, len(list(run))) for tier, run in groupby(self.tiers)]

    @property
    def usage(self) -> tuple[int, int]:
        """Prompt tokens, and the cached among them. Of the `n` answers to one prompt, only the first counts it."""
        if self.request.sampling.choice:
            return 0, 0
        return len(self.prompt.ids), self.prefill.cached_tokens if self.prefill else 0
