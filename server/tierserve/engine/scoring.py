"""Log-probabilities, at the served tier and at those below it, from one step's logits."""

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.batch import Ints
from tierserve.engine.messages import Score
from tierserve.engine.sequence import Plan, Results

SAMPLE = -1  # as a target: score whichever token was drawn


class Scoring:
    """Adds outputs for the lower tiers to a plan's own, and scores those that were asked for.

    The plan's outputs are numbered in its order. The batch's have the added ones sorted in among
    them: `sources` maps the batch's to the plan's, and `places` maps back.
    """

    def __init__(self, plan: Plan, runs: Ints, positions: Ints, probed: int) -> None:
        self._probed = probed
        self._wanted: list[tuple[int, int, int | None, range]] = []  # output, tier, top count, tiers read
        reads = [(plan.runs[run].tier, output) for output, run in enumerate(runs.tolist())]
        targets = {}
        for (tier, output), run, position in zip(reads[:], runs.tolist(), positions.tolist(), strict=True):
            sequence = plan.runs[run].sequence
            request, in_prompt = sequence.request, position < sequence.prompt_length
            asked = in_prompt or request.top_logprobs is not None or request.tier_logprobs
            if asked or output < probed:
                lower = range(tier if request.tier_logprobs or output < probed else 0)
                reads += [(each, output) for each in lower]
                targets[output] = sequence.tokens[position] if in_prompt else SAMPLE
                self._wanted.append((output, tier, (request.top_logprobs or 0) if asked else None, lower))
        self._by_tier = {o for o, *_ in self._wanted if plan.runs[runs[o]].sequence.request.tier_logprobs}
        order = np.argsort([-tier for tier, _ in reads], kind="stable")
        self.tiers, self.sources = np.array(reads, np.int32)[order].T
        self.places: Ints = np.argsort(order)[: len(runs)].astype(np.int32)
        self._rows = [row for row, source in enumerate(self.sources.tolist()) if source in targets]
        self._index = {(int(self.sources[row]), int(self.tiers[row])): index for index, row in enumerate(self._rows)}
        self._targets = [targets[self.sources[row]] for row in self._rows]

    @classmethod
    def needed(cls, plan: Plan, runs: Ints, positions: Ints, probed: int) -> "Scoring | None":
        asked = any(
            scored or (sampled and (s.request.top_logprobs is not None or s.request.tier_logprobs))
            for s, _, _, _, scored, sampled in plan.runs
        )
        return cls(plan, runs, positions, probed) if (asked or probed) and not plan.drafting else None

    def compute(self, logits: Tensor, samples: Tensor) -> list[Tensor]:
        served = self.places[self.sources[self._rows]]
        indices = torch.tensor([self._rows, self._targets, served.tolist()]).to(logits.device, non_blocking=True)
        rows, targets, served_rows = indices
        logprobs = logits[rows].log_softmax(-1)
        chosen = logprobs.gather(1, torch.where(targets == SAMPLE, samples[served_rows], targets)[:, None])[:, 0]
        top = logprobs.topk(min(max(count or 0 for _, _, count, _ in self._wanted), logits.shape[1]))
        pairs = [
            (self._index[o, tier], self._index[o, t])
            for o, tier, _, lower in self._wanted[: self._probed]
            for t in lower
        ]
        wide, narrow = logprobs[
            torch.tensor(pairs, dtype=torch.long).view(-1, 2).T.to(logits.device, non_blocking=True)
        ]
        return [chosen, top.indices, top.values, (wide.exp() * (wide - narrow)).sum(-1)]

    def read(self, samples: Ints, computed: list[np.ndarray], results: Results) -> None:
        chosen, top_ids, top_values, divergences = (array.tolist() for array in computed)
        for output, tier, count, lower in self._wanted:
            index = self._index[output, tier]
            if count is not None:
                by_tier = [chosen[self._index[output, t]] for t in (*lower, tier)] if output in self._by_tier else []
                top = tuple(zip(top_ids[index][:count], top_values[index][:count], strict=True))
                results.scores[output] = Score(chosen[index], top, tuple(by_tier))
            if output < self._probed:
                results.divergences.extend((tier, t, max(divergences.pop(0), 0.0)) for t in lower)
                results.agreements.append(samples[self._rows[self._index[output, 0]]] == results.ids[output])
