"""Decides when the lowest tier drafts for the others, on their own KV.

Drafting steps write only the core's KV. The next ordinary step reads a sequence's drafts as one run,
fills in the shells, and keeps each draft that equals the sample that the served tier draws there.
"""

from tierserve.engine.config import Speculate
from tierserve.engine.sequence import Sequence
from tierserve.scheduling.latency import LatencyModel

MAX_DRAFTS = 4
MAX_SEQUENCES = 16  # past this a step is bound by arithmetic, and drafts only add to it
WORTHWHILE_GAIN = 1.05
MEMORY = 200  # samples
PRIOR_MISSES = 3.0  # so that `auto` waits for evidence


class Speculator:
    def __init__(self, mode: Speculate, latency: LatencyModel) -> None:
        self.mode, self.latency = mode, latency
        self._hits, self._tries = 0.0, 0.0
        self._depth = 0

    @property
    def acceptance(self) -> float:
        return self._hits / (self._tries + PRIOR_MISSES)

    @property
    def keen(self) -> bool:
        """Whether it would draft now, and so needs the last step's tokens before the next is planned."""
        return self._depth > 0

    def note(self, agreed: bool) -> None:
        """Takes one sample of whether the lowest tier draws what the served one does."""
        self._hits = self._hits * (1 - 1 / MEMORY) + agreed
        self._tries = self._tries * (1 - 1 / MEMORY) + 1

    def drafters(self, sequences: list[Sequence], slack: float) -> list[Sequence]:
        """The sequences of a drafting step, or none if this step should be an ordinary one."""
        decoding = (s.generated and len(s.tokens) - s.computed == 1 + s.drafted for s in sequences)
        if self.mode == "off" or len(sequences) > MAX_SEQUENCES or not all(decoding):
            self._depth = 0
            return []
        able = [s for s in sequences if s.tier and not s.stepwise and s.generated + s.drafted + 1 < s.max_tokens]
        drafted = max(sequence.drafted for sequence in sequences)
        if not drafted:
            self._depth = self._best_depth(sequences, able, slack) if able else 0
        return able if drafted < self._depth else []

    def _best_depth(self, sequences: list[Sequence], able: list[Sequence], slack: float) -> int:
        def seconds(runs: list[tuple[int, int, int]], stalled: bool) -> float:
            work = self.latency.work(*runs)
            work.outputs, work.stalled = work.rows, stalled
            return self.latency.seconds(work)

        if self.mode == "auto" and (len(able) < len(sequences) or self.acceptance < 0.3):
            return 0
        plain = seconds([(s.tier, s.computed, 1) for s in sequences], stalled=False)
        draft = seconds([(0, s.computed, 1) for s in able], stalled=True)
        gains = {}
        for depth in range(1, MAX_DRAFTS + 1):
            cycle = depth * draft + seconds([(s.tier, s.computed, 1 + depth) for s in sequences], stalled=True)
            if cycle - plain < slack:
                gains[depth] = sum(self.acceptance**n for n in range(depth + 1)) * plain / cycle
        best = max(gains, key=gains.__getitem__, default=0)
        return best if self.mode == "on" or gains.get(best, 0) > WORTHWHILE_GAIN else 0
