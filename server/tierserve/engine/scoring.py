"""Log-probabilities, at the served tier and at those below it, from one step's logits."""

from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tierserve.backends.sampling import NOT_FINITE
from tierserve.scheduling.messages import Score
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.step import Results, Step

Output = tuple[Sequence, int, int]  # whose it is, the tier that is read, and the position that it predicts

SAMPLE = -1  # as a target: score whichever token was drawn
PROBED_ROWS = 4


class _Wanted(NamedTuple):
    output: int
    target: int
    top: int | None  # how many alternatives; None if it is only probed
    by_tier: bool
    tiers: range  # those that are read out, ending with the served one


class Scoring:
    """Adds rows of logits at the lower tiers to a step's outputs, and scores the outputs that were asked for.

    `reads` has all rows as (output, tier), widest first, and `logit_rows` has each output's row at its served tier.
    Only a supernet is read below its served tier, and there every lower tier is within it.
    """

    def __init__(self, outputs: list[Output], probed: int) -> None:
        self._wanted, self._probed = list[_Wanted](), probed
        pairs = [(index, output[1]) for index, output in enumerate(outputs)]
        for index, (sequence, tier, position) in enumerate(outputs):
            request, in_prompt = sequence.request, position < sequence.prompt_length
            if (asked := in_prompt or sequence.wants_logprobs) or index < probed:
                tiers = range(0 if request.tier_logprobs or index < probed else tier, tier + 1)
                target = sequence.tokens[position] if in_prompt else SAMPLE
                top = (request.top_logprobs or 0) if asked else None
                self._wanted.append(_Wanted(index, target, top, request.tier_logprobs, tiers))
                pairs += [(index, lower) for lower in tiers[:-1]]
        pairs.sort(key=lambda pair: -pair[1])
        self._rows = {pair: row for row, pair in enumerate(pairs)}
        self.reads = pairs
        self.logit_rows = [self._rows[index, output[1]] for index, output in enumerate(outputs)]

    @classmethod
    def needed(cls, step: Step, outputs: list[Output], max_outputs: int) -> "Scoring | None":
        probed = 0
        if step.probing and outputs and (widest := outputs[0][1]):
            taken = sum(1 + tier * sequence.request.tier_logprobs for sequence, tier, _ in outputs)
            probed = sum(tier > 0 for _, tier, _ in outputs[: min(PROBED_ROWS, (max_outputs - taken) // widest)])
        asked = not step.drafting and any(s.wants_logprobs or position < s.prompt_length for s, _, position in outputs)
        return cls(outputs, probed) if asked or probed else None

    def compute(self, logits: Tensor, samples: Tensor) -> list[Tensor]:
        """Launches the work, with a row for each tier of each wanted output, in order. The probed come first."""
        table, probed = list[tuple[int, int, int, int]](), 0
        for output, target, _, _, tiers in self._wanted:
            served_row = len(table) + len(tiers) - 1
            table += [(self._rows[output, tier], target, self.logit_rows[output], served_row) for tier in tiers]
            probed = len(table) if output < self._probed else probed
        logit_rows, targets, served_logit_rows, served_rows = (
            torch.tensor(table).to(logits.device, non_blocking=logits.is_cuda).T
        )
        logprobs = logits[logit_rows].log_softmax(-1)
        drawn = samples[served_logit_rows].clamp(min=0)  # NOT_FINITE is no index
        targets = torch.where(targets == SAMPLE, drawn, targets * (targets < logits.shape[1]))
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        top = logprobs.topk(min(max(wanted.top or 0 for wanted in self._wanted), logits.shape[1]))
        served = logprobs[served_rows[:probed]]
        return [chosen, top.indices, top.values, (served.exp() * (served - logprobs[:probed])).sum(-1)]

    def read(self, by_read: Results, computed: list[Any]) -> Results:
        """Puts the samples back in the step's order, and adds what `compute` gave.

        An output gets NOT_FINITE for its id if any score that it asked for is not finite.
        """
        results = by_read._replace(ids=[by_read.ids[row] for row in self.logit_rows])
        chosen, top_ids, top_values, divergences = computed
        end = 0
        for output, _, count, by_tier, tiers in self._wanted:
            first, end = end, end + len(tiers)
            if count is not None:
                top = tuple(zip(top_ids[end - 1][:count], top_values[end - 1][:count], strict=True))
                results.scores[output] = Score(chosen[end - 1], top, tuple(chosen[first:end]) if by_tier else ())
                if not isfinite(sum(chosen[first if by_tier else end - 1 : end]) + sum(top_values[end - 1][:count])):
                    results.ids[output] = NOT_FINITE
            if output < self._probed:
                probes = ((tier, divergences[first + tier]) for tier in tiers[:-1])
                results.divergences.extend((tiers[-1], tier, max(kl, 0.0)) for tier, kl in probes if isfinite(kl))
        return results
