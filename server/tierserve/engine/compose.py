"""Picks each step's rows, so that no step is wider or longer than the tightest budget can bear.

A step pays for its widest row. So the tightest answers go in first and set a time limit; prompts that
are due get their share of it; and everything else rides only if it fits.
"""

from bisect import bisect_left
from collections.abc import Iterable
from math import inf
from operator import attrgetter, itemgetter

from tierserve.engine.sequence import Run, Sequence
from tierserve.routing.latency import LatencyModel, Work

PACE_MARGIN = 0.85  # of the time that the tightest answer has for each token
PEERS = 2.0  # an answer with less than this many times the tightest one's time cannot sit out
LONGEST_STEP = 6.0  # in single steps at the top tier, where a tight request may arrive at any moment
BACKGROUND_RIDE = 1.03  # background work may lengthen a foreground step by this factor
BACKGROUND_STEP = 1.5  # the length of a step of background work alone, in single steps at the top tier
VIGILANCE = 30.0  # seconds after a budget was last seen in which steps are kept short
NEGLECT = 1.0  # seconds without progress, after which a sequence is owed a turn
NEGLECTED_SHARE = 0.03  # of the server's time, which such turns may take
SMALLEST_CHUNK = 16


class StepBuilder:
    """The runs of one step so far."""

    def __init__(self, latency: LatencyModel, max_rows: int, max_outputs: int) -> None:
        self.latency, self.work = latency, latency.work()
        self.runs: list[Run] = []
        self._rows, self._outputs = max_rows, max_outputs

    @property
    def seconds(self) -> float:
        return self.latency.seconds(self.work) if self.runs else 0.0

    def take(self, runs: list[Run], limit: float = inf) -> bool:
        """Takes the longest start of `runs` that fits, and says if that was all."""
        if not runs:
            return True
        work = self._with(runs)
        if whole := self._fits(work, limit):
            self.work, self.runs = work, self.runs + runs
            return whole
        taken, size = 0, len(runs) // 2
        while size:  # a binary search that sums up each run about once
            work = self._with(part := runs[taken : taken + size])
            if part and self._fits(work, limit):
                self.work, self.runs, taken = work, self.runs + part, taken + len(part)
            else:
                size //= 2
        return False

    def read(self, sequences: Iterable[Sequence], limit: float) -> None:
        """Fills the step with prompt chunks, in order. An empty step always takes one."""
        for sequence in sequences:
            gap = len(sequence.tokens) - sequence.computed
            if self.take([next_run(sequence, gap)], limit):
                continue
            lengths = range(1, min(gap, self._rows + 1))
            length = bisect_left(
                lengths, True, key=lambda n: not self._fits(self._with([next_run(sequence, n)]), limit)
            )  # noqa: B023
            if not self.runs:
                length = max(length, min(gap, SMALLEST_CHUNK, self._rows, self._outputs))
            if length:
                self.take([next_run(sequence, length)])
            return

    def _with(self, runs: list[Run]) -> Work:
        work = self.work.copy()
        rows, outputs, values = work.rows, work.outputs, self.latency.shape.kv_values
        read = pairs = 0.0
        for sequence, tier, start, length, scored, sampled in runs:
            rows[tier] += length
            outputs[tier] += scored + sampled
            if sequence.request.tier_logprobs:
                for lower in range(tier):
                    outputs[lower] += scored + sampled
            read += values[tier] * (start + length)
            pairs += values[tier] * length * (start + (length + 1) / 2)
        work.runs, work.kv_read, work.kv_pairs = work.runs + len(runs), work.kv_read + read, work.kv_pairs + pairs
        return work

    def _fits(self, work: Work, limit: float) -> bool:
        room = sum(work.rows) <= self._rows and max(sum(work.outputs), work.runs) <= self._outputs
        return room and (limit == inf or self.latency.seconds(work) <= limit)


def next_run(sequence: Sequence, length: int) -> Run:
    start = sequence.computed
    end = start + length
    scored = max(min(end, sequence.prompt_length - 1) - max(start, sequence.unscored), 0)
    sampled = 1 + sequence.drafted if end == len(sequence.tokens) and sequence.max_tokens else 0
    return Run(sequence, sequence.tier, start, length, scored, sampled)


def decoding_run(sequence: Sequence) -> Run:
    rows = 1 + sequence.drafted
    return Run(sequence, sequence.tier, sequence.computed, rows, 0, rows)


class Composer:
    def __init__(self, latency: LatencyModel, max_rows: int, max_outputs: int) -> None:
        self.latency, self.max_rows, self.max_outputs = latency, max_rows, max_outputs
        self.slack = inf  # the least time that any answer could lose, as of the last step
        self._budget_seen_at = -inf
        self._owed = 0.0

    def new_step(self) -> StepBuilder:
        return StepBuilder(self.latency, self.max_rows, self.max_outputs)

    def compose(self, sequences: list[Sequence], now: float, longest: float) -> StepBuilder:
        """`sequences` have a gap to close, and come in order of rank."""
        step = self.new_step()
        alone = [self.latency.seconds(self.latency.work((tier, 0, 1))) for tier in range(self.latency.tier_count)]
        if (neglected := self._neglected(sequences, now)) is not None:
            step.read([neglected], 0.0)
            self._owed -= step.seconds
            sequences = [sequence for sequence in sequences if sequence is not neglected]

        paced, urgent, answers, prompts, background = [], [], [], [], []
        for sequence in sequences:
            decoding = sequence.generated and len(sequence.tokens) - sequence.computed == 1 + sequence.drafted
            if sequence.priority > 0:
                background.append((sequence, decoding))
            elif sequence.late or not sequence.horizon:
                (answers if decoding else prompts).append(sequence)
            elif decoding:
                left = max(sequence.horizon - sequence.generated, 1)
                pace = min((sequence.deadline - now) / left, sequence.due(sequence.generated + 1) - now)
                paced.append((pace / alone[sequence.tier], pace, left, sequence))
            else:
                urgent.append(sequence)
        if paced or urgent:
            self._budget_seen_at = now
        if now - self._budget_seen_at < VIGILANCE:
            longest = min(longest, LONGEST_STEP * alone[-1])

        limit, patient = self._take_tightest(step, paced, longest)
        share, urgent = self._prompt_share(urgent, max(step.seconds, alone[0]), now)
        if share:
            needed = step.seconds / max(1 - share, 1e-3)
            limit = max(limit, min(needed, step.seconds + self.slack / 2, longest))
        room = limit * (1 - share) if share else limit
        step.take([decoding_run(sequence) for sequence in patient], room)
        step.take([decoding_run(sequence) for sequence in answers], room if paced or urgent else inf)
        step.read(urgent, limit)
        step.read(prompts, limit if paced or urgent else max(limit, 2 * step.seconds))

        if background:
            spare = min(limit, step.seconds * BACKGROUND_RIDE) if step.runs else BACKGROUND_STEP * alone[-1]
            decodes = [decoding_run(sequence) for sequence, decoding in background if decoding]
            step.take(decodes[:1], spare if step.runs else inf)
            step.take(decodes[1:], spare)
            step.read([sequence for sequence, decoding in background if not decoding], spare)
        self._owed = min(self._owed + NEGLECTED_SHARE * step.seconds, 0.0)
        return step

    def _neglected(self, sequences: list[Sequence], now: float) -> Sequence | None:
        if self._owed < 0:
            return None
        longest_idle = min(sequences, key=attrgetter("advanced_at"))
        return longest_idle if now - longest_idle.advanced_at > NEGLECT and len(sequences) > 1 else None

    def _take_tightest(
        self, step: StepBuilder, paced: list[tuple[float, float, int, Sequence]], longest: float
    ) -> tuple[float, list[Sequence]]:
        """Takes the answers that cannot sit out. Gives the step's time limit, and the others, narrow ones first."""
        self.slack = inf
        if not paced:
            return longest, []
        paced.sort(key=itemgetter(0))
        _, leading_pace, _, leader = paced[0]
        bound, width = max(leading_pace, 0) * PEERS, leader.tier
        tight, narrow, wide = [], [], []
        for _, pace, _, sequence in paced:
            (wide if sequence.tier > width else tight if pace <= bound else narrow).append(sequence)
        step.take([decoding_run(sequence) for sequence in tight])
        seconds = step.seconds
        self.slack = min((pace - seconds) * left for _, pace, left, _ in paced)
        return max(min(min(map(itemgetter(1), paced)) * PACE_MARGIN, longest), seconds), narrow + wide

    def _prompt_share(self, urgent: list[Sequence], decode_step: float, now: float) -> tuple[float, list[Sequence]]:
        """The share of the coming time that prompts need to be read when due, and the order to read them in."""
        dues = []
        for sequence in urgent:
            own_step = max(decode_step, self.latency.seconds(self.latency.work((sequence.tier, 0, 1))))
            decoding = own_step * (sequence.horizon - sequence.generated)
            due = min(sequence.first_token_due, sequence.deadline - decoding, sequence.due(sequence.generated + 1))
            dues.append((sequence.priority, due, sequence.request.id, sequence))
        dues.sort()
        share = reading = 0.0
        for _, due, _, sequence in dues:
            per_token, _ = self.latency.marginal_seconds(sequence.tier, len(sequence.tokens) // 2)
            reading += per_token * (len(sequence.tokens) - sequence.computed)
            share = max(share, reading / max((due - now) * PACE_MARGIN, reading))
        return share, [sequence for *_, sequence in dues]
