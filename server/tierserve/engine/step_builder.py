"""Collects runs into a step, within its rows, its outputs and a time limit."""

from bisect import bisect_left
from collections.abc import Iterable
from math import inf

from tierserve.engine.sequence import Run, Sequence
from tierserve.scheduling.latency import LatencyModel, Work

SMALLEST_CHUNK = 16


class StepBuilder:
    def __init__(self, latency: LatencyModel, max_outputs: int) -> None:
        self.latency, self.work = latency, latency.work()
        self.runs: list[Run] = []
        self.seconds = 0.0
        self._rows, self._outputs = latency.max_rows, max_outputs

    def take(self, runs: list[Run], limit: float = inf) -> None:
        """Takes the longest start of `runs` that fits, by a binary search that sums each run up about twice."""
        taken, size = 0, len(runs)
        while size and taken < len(runs):
            if self._try(runs[taken : taken + size], limit):
                taken += size
            else:
                size //= 2

    def decode(self, sequences: Iterable[Sequence], limit: float = inf) -> None:
        """Takes the next token of each sequence, with its drafts."""
        new = tuple.__new__  # a third of the cost of calling Run, on the scheduler's hottest line
        self.take([new(Run, (s, s.tier, s.computed, s.drafted + 1, 0, s.drafted + 1)) for s in sequences], limit)

    def read(self, sequences: Iterable[Sequence], limit: float) -> None:
        """Fills the step with chunks of prompts, in order. An empty step always takes one."""
        for sequence in sequences:
            if not self._try([_chunk(sequence, len(sequence.tokens) - sequence.computed)], limit):
                self._read_part(sequence, limit)
                return

    def _read_part(self, sequence: Sequence, limit: float) -> None:
        gap = len(sequence.tokens) - sequence.computed
        if sequence.drafted:  # drafts are verified whole
            self.decode([] if self.runs else [sequence])
            return
        lengths = range(1, min(gap, self._rows + 1))
        length = bisect_left(lengths, True, key=lambda n: self._cost(self._with([_chunk(sequence, n)]), limit) == inf)
        if not self.runs:
            length = max(length, min(gap, SMALLEST_CHUNK))
        while length and not self._try([_chunk(sequence, length)], inf):
            length //= 2

    def _try(self, runs: list[Run], limit: float) -> bool:
        seconds = self._cost(work := self._with(runs), limit)
        if fits := seconds < inf:
            self.work, self.seconds = work, seconds
            self.runs += runs
        return fits

    def _cost(self, work: Work, limit: float) -> float:
        """Its seconds, or infinity if it does not fit."""
        room = sum(work.rows) <= self._rows and max(sum(work.outputs), work.runs) <= self._outputs
        return seconds if room and (seconds := self.latency.seconds(work)) <= limit else inf

    def _with(self, runs: list[Run]) -> Work:
        work = self.work.copy()
        rows, outputs, values = work.rows, work.outputs, self.latency.shape.kv_values
        read, pairs = 0, 0.0
        for sequence, tier, start, length, scored, sampled in runs:
            rows[tier] += length
            outputs[tier] += scored + sampled
            if sequence.request.tier_logprobs:
                for lower in range(tier):
                    outputs[lower] += scored + sampled
            read += values[tier] * (start + length)
            if length > 1:  # the last row attends to all that is read, and the others to less
                pairs += values[tier] * (length - 1) * (start + length / 2)
        work.runs += len(runs)
        work.kv_read += read
        work.kv_pairs += read + pairs
        return work


def _chunk(sequence: Sequence, length: int) -> Run:
    start = sequence.computed
    end = start + length
    scored = max(min(end, sequence.prompt_length - 1) - max(start, sequence.unscored), 0)
    sampled = 1 + sequence.drafted if end == len(sequence.tokens) and sequence.max_tokens else 0
    return Run(sequence, sequence.tier, start, length, scored, sampled)
