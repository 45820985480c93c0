"""Picks each step's rows, so that no step is wider or longer than the tightest budget can bear.

A step pays for its widest row. So the tightest answers go in first and set a time limit; prompts that
are due get their share of it; and everything else rides only if it fits.
"""

from math import inf
from operator import attrgetter, itemgetter

from tierserve.engine.sequence import Sequence
from tierserve.engine.step_builder import StepBuilder
from tierserve.scheduling.latency import LatencyModel

PACE_MARGIN = 0.85  # of the time that the tightest answer has for each token
LEEWAY = 0.7  # the same, for work with no live budget: slack that it used up would be lost to the next arrival
ANSWER_RIDE = 1.15  # but its answers, being cheap to add, may always lengthen a step by this factor
PEERS = 2.0  # an answer with less than this many times the tightest one's time cannot sit out
LONGEST_STEP = 5.0  # single steps at the top tier that riders may add, while a tight request may arrive at any moment
VIGILANCE = 30.0  # seconds after the last budget for which that holds
BACKGROUND_RIDE = 1.03  # background work may lengthen a foreground step by this factor
BACKGROUND_STEP = 1.5  # a step of background work alone, in single steps at the top tier
NEGLECT = 1.0  # seconds without progress, after which a sequence is owed a turn
NEGLECTED_SHARE = 0.03  # of the server's time, which such turns may take

Paced = tuple[float, int, Sequence]  # seconds that it has for each token, and tokens left


class Composer:
    def __init__(self, latency: LatencyModel, max_outputs: int) -> None:
        self.latency, self.max_outputs = latency, max_outputs
        self.slack = inf  # the least time that any answer could lose, as of the last step
        self._budget_seen_at = -inf
        self._owed = 0.0

    def compose(self, sequences: list[Sequence], now: float, longest: float) -> StepBuilder:
        """`sequences` each have a gap to close, and come in order of rank. `longest` suits those to be truncated."""
        step = StepBuilder(self.latency, self.max_outputs)
        sequences = self._relieve_neglect(step, sequences, now)
        paced, due, answers, prompts, background = _classify(sequences, now)
        if paced or due:
            self._budget_seen_at, longest = now, inf  # live budgets set their own limit, and lost ones none
        top_step = self.latency.single_step(self.latency.tier_count - 1)
        patient = self._take_tightest(step, paced)
        if now - self._budget_seen_at < VIGILANCE:
            longest = min(longest, step.seconds + LONGEST_STEP * top_step)
        limit = max(min(paced[0][0] * PACE_MARGIN, longest), step.seconds) if paced else longest
        share = self._order_prompts(due, step.seconds, now)
        if share:  # prompts may borrow from the answers' slack
            limit = max(limit, min(step.seconds / max(1 - share, 1e-3), step.seconds + self.slack / 2, longest))
        if paced or due:
            step.decode(patient, limit * (1 - share))
            leeway = min(limit, paced[0][0] * LEEWAY) if paced else limit
            step.decode(answers, max(min(leeway, limit * (1 - share)), min(step.seconds * ANSWER_RIDE, limit)))
            step.read(due, limit)
            step.read(prompts, leeway)
        else:
            step.decode(answers)
            step.read(prompts, max(limit, 2 * step.seconds))

        if background:
            spare = min(limit, step.seconds * BACKGROUND_RIDE) if step.runs else BACKGROUND_STEP * top_step
            step.read(background, spare)
        self._owed = min(self._owed + NEGLECTED_SHARE * step.seconds, 0.0)
        return step

    def _relieve_neglect(self, step: StepBuilder, sequences: list[Sequence], now: float) -> list[Sequence]:
        """Nobody starves: the longest idle gets a turn, at a bounded cost. Gives the other sequences."""
        if self._owed < 0 or len(sequences) == 1:
            return sequences
        neglected = min(sequences, key=attrgetter("advanced_at"))
        if now - neglected.advanced_at < NEGLECT:
            return sequences
        step.read([neglected], 0.0)
        self._owed -= step.seconds
        return [sequence for sequence in sequences if sequence is not neglected]

    def _take_tightest(self, step: StepBuilder, paced: list[Paced]) -> list[Sequence]:
        """Takes the answers that cannot sit out. Sorts `paced`, and gives the others, narrow ones first."""
        self.slack = inf
        if not paced:
            return []
        paced.sort(key=itemgetter(0))
        # The leader has the least time for its tier, so narrow and wide steps alternate as the slack evens out.
        tightest = {sequence.tier: pace for pace, _, sequence in reversed(paced)}
        width = min(tightest, key=lambda tier: tightest[tier] / self.latency.single_step(tier))
        bound = max(tightest[width], 0) * PEERS
        tight, narrow, wide = list[Sequence](), list[Sequence](), list[Sequence]()
        for pace, _, sequence in paced:
            (wide if sequence.tier > width else tight if pace <= bound else narrow).append(sequence)
        step.decode(tight)
        seconds = step.seconds
        self.slack = min([(pace - seconds) * left for pace, left, _ in paced])
        return narrow + wide

    def _order_prompts(self, prompts: list[Sequence], decode_step: float, now: float) -> float:
        """Sorts prompts by when they must be read, and gives the share of the coming time that this takes."""
        dues = {}
        for s in prompts:
            decoding = max(decode_step, self.latency.single_step(s.tier)) * (s.horizon - s.generated)
            dues[s] = min(s.first_token_due, s.deadline - decoding, s.due(s.generated + 1))
        prompts.sort(key=lambda sequence: (sequence.priority, dues[sequence]))
        share = reading = 0.0
        for s in prompts:
            reading += self.latency.prompt_token(s.tier, len(s.tokens) // 2) * (len(s.tokens) - s.computed)
            share = max(share, reading / max((dues[s] - now) * PACE_MARGIN, reading, 1e-9))
        return share


def _classify(
    sequences: list[Sequence], now: float
) -> tuple[list[Paced], list[Sequence], list[Sequence], list[Sequence], list[Sequence]]:
    """Answers and prompts with a live budget, answers and prompts without one, and background work."""
    paced = list[Paced]()
    due, answers, prompts, background = (list[Sequence]() for _ in range(4))
    for s in sequences:
        decoding = s.generated and len(s.tokens) - s.computed == 1 + s.drafted
        if s.priority > 0:
            background.append(s)
        elif s.late or not s.horizon:
            (answers if decoding else prompts).append(s)
        elif decoding:
            left = s.horizon - s.generated if s.horizon > s.generated else 1
            pace = (s.deadline - now) / left
            if s.budget.per_token < inf:
                pace = min(pace, s.due(s.generated + 1) - now)
            paced.append((pace, left, s))
        else:
            due.append(s)
    return paced, due, answers, prompts, background
