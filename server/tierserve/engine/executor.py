"""Turns a plan into arrays, runs it on a back end, and reads the results back.

`launch` never waits for a GPU, so the next step can be launched before this one is collected.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backend
from tierserve.backends.batch import Batch, Draws, Ints
from tierserve.backends.sampling import mix
from tierserve.engine.edits import Editor
from tierserve.engine.kv_cache import KVCache
from tierserve.engine.scoring import Scoring
from tierserve.engine.sequence import Plan, Results, Sequence
from tierserve.model.model import Model

log = logging.getLogger(__name__)

COLDEST = 1e-5  # a temperature below this is greedy
PROBED_ROWS = 4


@dataclass
class Flight:
    """A launched step."""

    plan: Plan
    samples: Tensor  # on the device
    places: Ints  # where each of the plan's outputs lies in `samples`
    scoring: Scoring | None
    faults: dict[Sequence, str]
    on_host: list[Tensor]  # the samples, then the scoring's tensors
    done: torch.cuda.Event | None


class Executor:
    def __init__(self, model: Model, backend: Backend, cache: KVCache, slots: int) -> None:
        self._backend, self._cache = backend, cache
        self._editor = Editor(model.vocabulary, model.spec.vocab_size)
        # Each running sequence's sampling settings, by slot, so that a step only gathers them.
        self._tenants: list[Sequence | None] = [None] * slots
        self._settings = np.zeros((3, slots), np.float32)
        self._top_k, self._seeds = np.zeros(slots, np.int32), np.zeros(slots, np.uint64)

    @torch.no_grad()
    def launch(self, plan: Plan, previous: Flight | None) -> Flight:
        sequences, *columns = zip(*plan.runs, strict=True)
        tiers, starts, lengths, scored, sampled = np.array(columns, np.int32)
        slots = np.array([self._slot(sequence) for sequence in sequences], np.int32)
        tokens = [token for s, _, start, length, _, _ in plan.runs for token in s.tokens[start : start + length]]
        last_rows = lengths.cumsum(dtype=np.int32) - 1
        carried = np.full(len(tokens), -1, np.int32)
        if previous is not None:
            awaited = np.array([sequence.awaited for sequence in sequences])
            carriers = np.flatnonzero((awaited >= 0) & (sampled > 0))
            carried[last_rows[carriers]] = previous.places[awaited[carriers]]

        # A run's outputs are its last rows, but for a prompt's final row where nothing is sampled.
        counts = scored + sampled
        runs = np.repeat(np.arange(len(sequences), dtype=np.int32), counts)
        skipped = np.array([s.prompt_length for s in sequences]) == (starts + lengths) * (sampled == 0)
        back = (counts.cumsum() + skipped)[runs] - np.arange(len(runs)) - 1
        rows, positions = last_rows[runs] - back, (starts + lengths)[runs] - back  # the position that it predicts
        scoring = Scoring.needed(plan, runs, positions, self._probed(plan, tiers[runs]))
        sources, output_tiers = (
            (scoring.sources, scoring.tiers) if scoring else (np.arange(len(runs), dtype=np.int32), tiers[runs])
        )
        places = scoring.places if scoring else sources

        pages = self._cache.table(slots, int((starts + lengths).max()))
        batch = Batch(
            tiers,
            starts,
            lengths,
            pages,
            np.array(tokens, np.int32),
            carried,
            _ints(rows[sources]),
            _ints(output_tiers),
        )
        logits = self._backend.forward(batch, previous.samples if previous and carried.max() >= 0 else None)
        faults: dict[Sequence, str] = {}
        samples = torch.empty(0, dtype=torch.long)
        if len(runs):
            edited = self._edit(plan, logits, counts.cumsum() - sampled, places, faults, keep=scoring is not None)
            samples = self._backend.sample(edited, self._draws(slots[runs][sources], positions[sources]))
        on_device = [samples, *(scoring.compute(logits, samples) if scoring else ())]
        on_host = [tensor.to("cpu", non_blocking=logits.is_cuda) for tensor in on_device]
        done = torch.cuda.current_stream().record_event() if logits.is_cuda else None
        return Flight(plan, samples, places, scoring, faults, on_host, done)

    def collect(self, flight: Flight) -> Results:
        if flight.done is not None:
            flight.done.synchronize()
        samples, *scores = (tensor.numpy() for tensor in flight.on_host)
        results = Results(samples[flight.places].tolist(), {}, flight.faults, [], [])
        if flight.scoring:
            flight.scoring.read(samples, scores, results)
        return results

    def _slot(self, sequence: Sequence) -> int:
        assert sequence.lease
        slot = sequence.lease.slot
        if self._tenants[slot] is not sequence:
            self._tenants[slot], sampling = sequence, sequence.request.sampling
            temperature = sampling.temperature if sampling.temperature >= COLDEST else 0
            self._settings[:, slot] = temperature, sampling.top_p, sampling.min_p
            self._top_k[slot] = min(max(sampling.top_k, 0), self._backend.setup.sampled_ids)
            seed = mix(np.array([sampling.seed % 2**64], np.uint64))
            self._seeds[slot] = mix(seed + np.uint64(sampling.choice + 1))[0]
        return slot

    def _draws(self, slots: Ints, positions: Ints) -> Draws:
        temperature, top_p, min_p = self._settings.take(slots, 1)
        return Draws(
            temperature, self._top_k[slots], top_p, min_p, mix(self._seeds[slots] + positions.astype(np.uint64))
        )

    def _probed(self, plan: Plan, tiers: Ints) -> int:
        """How many of the first outputs, which are the widest, also get their lower tiers read out."""
        if not plan.probing or not tiers.any():
            return 0
        room = (self._backend.setup.max_outputs - sum(plan.work.outputs)) // int(tiers[0])
        return min(PROBED_ROWS, room, int(np.count_nonzero(tiers)))

    def _edit(
        self, plan: Plan, logits: Tensor, firsts: Ints, places: Ints, faults: dict[Sequence, str], keep: bool
    ) -> Tensor:
        edited = logits
        for (sequence, _, start, length, _, sampled), first in zip(plan.runs, firsts.tolist(), strict=True):
            request = sequence.request
            if sequence.stepwise or request.sampling.logit_bias or sequence.generated < request.min_tokens:
                edited = logits.clone() if keep and edited is logits else edited  # scores are the model's own
                try:
                    for index in range(sampled):
                        self._editor.edit(edited[places[first + index]], sequence, start + length - sampled + 1 + index)
                except Exception as error:  # whatever it is, it is this request's alone
                    log.warning("Sampling failed for one request: %s", type(error).__name__)
                    faults[sequence] = f"Sampling failed: {error}"
        return edited


def _ints(array: Ints) -> Ints:
    return np.ascontiguousarray(array, np.int32)
