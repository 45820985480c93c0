"""One answer, as the engine's tokens turn into its text."""

from itertools import groupby
from typing import Literal

from tierserve.scheduling.messages import EndReason, Prefill, Request, Score, Token
from tierserve.text.prompt import Prompt
from tierserve.text.stream import Characters, Stops


class Answer:
    """The lists have an entry for each token and only grow, so a reader keeps just an index. They are columns
    because an object for each token would keep the garbage collector busy.

    A token's text is what it released, which may lag behind it. `tail` is what was still held at the end.
    """

    def __init__(self, request: Request, prompt: Prompt, spellings: list[bytes], stops: Stops) -> None:
        self.request = request
        self.prompt = prompt
        self.tier = request.max_tier  # where it was last seen
        self.predicted = 0.0
        self.prefill: Prefill | None = None
        self.ids: list[int] = []
        self.tiers: list[int] = []
        self.scores: list[Score | None] = []
        self.texts: list[str] = []
        self.offsets: list[int] = []
        self.tail = ""
        self.end: EndReason | None = None
        self.failure = ""  # the engine's words, if it ended in an error
        self.to_first = 0.0  # seconds from arrival
        self.elapsed = 0.0
        self._spellings = spellings
        self._characters = Characters()
        self._stops = stops

    def begin(self, prefill: Prefill) -> None:
        self.prefill, self.tier = prefill, prefill.tier

    def add(self, token: Token, now: float) -> bool:
        """Returns whether the token completed a stop string, of which the engine knows nothing."""
        if not self.ids:
            self.to_first = now - self.request.arrival
        self.ids.append(token.id)
        self.tiers.append(token.tier)
        self.scores.append(token.score)
        self.tier = token.tier
        text, offset = self._characters.push(b"" if token.id in self.request.stop_ids else self._spellings[token.id])
        self.texts.append(self._stops.push(text, armed=len(self.ids) >= self.request.min_tokens))
        self.offsets.append(offset)
        return self._stops.found

    def finish(self, end: EndReason, now: float) -> None:
        self.end = end
        self.elapsed = now - self.request.arrival
        if not self.ids:
            self.to_first = self.elapsed
        if not self._stops.found:
            self.tail = self._stops.held + self._characters.rest()

    @property
    def text(self) -> str:
        return "".join(self.texts) + self.tail

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "stop" if self.end == "stop" else "length"

    @property
    def budget_met(self) -> bool | None:
        budget = self.request.budget
        return budget.met(self.to_first, self.elapsed, len(self.ids)) if budget else None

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
