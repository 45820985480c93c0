"""Turns a plan into arrays, runs it on a back end, and reads the results back.

`launch` never waits for a GPU, so the next step can be launched before this one is collected. It works on lists
and makes one array of them: a step on a CPU flushes the caches, and then each distinct NumPy call costs microseconds.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backend
from tierserve.backends.batch import Batch, Draws
from tierserve.backends.sampling import noise_key
from tierserve.engine.logit_processing import Editor
from tierserve.engine.scoring import Scoring
from tierserve.engine.sequence import Output, Plan, Results, Sequence
from tierserve.model.model import Model
from tierserve.scheduling.kv_cache import KVCache

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Flight:
    """A launched step. `on_host` has the samples and then the scoring's tensors, and is empty with no outputs."""

    plan: Plan
    samples: Tensor | None  # on the device
    scoring: Scoring | None
    faults: dict[Sequence, str]
    on_host: list[Tensor]
    done: torch.cuda.Event | None


class Executor:
    def __init__(self, model: Model, backend: Backend, cache: KVCache) -> None:
        self._backend, self._cache = backend, cache
        self._editor = Editor(model.vocabulary, model.spec.vocab_size)
        self._on_gpu = backend.setup.device.type == "cuda"

    def launch(self, plan: Plan, previous: Flight | None) -> Flight:
        tokens, carried, outputs = _rows(plan, previous)
        scoring = Scoring.needed(plan, outputs, self._backend.setup.max_outputs)
        reads = scoring.reads if scoring else outputs
        batch = self._batch(plan, tokens, carried, reads)
        logits = self._backend.forward(batch, previous.samples if previous and max(carried) >= 0 else None)
        flight = Flight(plan, None, scoring, {}, [], None)
        if outputs:
            flight.samples = self._backend.sample(self._edit(logits, outputs, flight), _draws(reads))
            flight.on_host = [flight.samples, *(scoring.compute(logits, flight.samples) if scoring else ())]
        if self._on_gpu:
            flight.on_host = [tensor.to("cpu", non_blocking=True) for tensor in flight.on_host]
            flight.done = torch.cuda.current_stream().record_event()
        return flight

    def collect(self, flight: Flight) -> Results:
        if flight.done is not None:
            flight.done.synchronize()
        samples, *scores = [tensor.tolist() for tensor in flight.on_host] or [[]]
        results = Results(samples, {}, flight.faults, [], [])
        return flight.scoring.read(results, scores) if flight.scoring else results

    def _batch(self, plan: Plan, tokens: list[int], carried: list[int], reads: list[Output]) -> Batch:
        sequences, tiers, starts, lengths, _, _ = zip(*plan.runs, strict=True)
        slots = [sequence.lease.slot for sequence in sequences]
        columns = [tiers, starts, lengths, tokens, carried, [read[1] for read in reads], [read[2] for read in reads]]
        joined, parts, end = np.array([value for column in columns for value in column], np.int32), [], 0
        for column in columns:
            parts.append(joined[end : (end := end + len(column))])
        pages = self._cache.table(slots, max(map(sum, zip(starts, lengths, strict=True))))
        return Batch(parts[0], parts[1], parts[2], pages, *parts[3:])

    def _edit(self, logits: Tensor, outputs: list[Output], flight: Flight) -> Tensor:
        edited, scoring = logits, flight.scoring
        for index, (sequence, _, _, position) in enumerate(outputs):
            if sequence.edited and position >= sequence.prompt_length:
                edited = logits.clone() if scoring and edited is logits else edited  # scores are the model's own
                try:
                    self._editor.edit(edited[scoring.places[index] if scoring else index], sequence, position)
                except Exception as error:  # whatever it is, it is this request's alone
                    log.warning("Sampling failed for one request: %s", type(error).__name__)
                    flight.faults[sequence] = f"Sampling failed: {error}"
        return edited


def _rows(plan: Plan, previous: Flight | None) -> tuple[list[int], list[int], list[Output]]:
    """Each row's token, the earlier output that it is carried over from, and the plan's outputs."""
    tokens, carried, outputs = list[int](), list[int](), list[Output]()
    for sequence, tier, start, length, scored, sampled in plan.runs:
        end = start + length
        tokens += sequence.tokens[start:end]
        carried += [-1] * length
        if previous and sampled and sequence.awaited >= 0:
            carried[-1] = previous.scoring.places[sequence.awaited] if previous.scoring else sequence.awaited
        # Outputs end the run, unless its last row ends a prompt that gets no answer.
        last = end - (not sampled and end == sequence.prompt_length)
        for position in range(last - scored - sampled + 1, last + 1):
            outputs.append((sequence, len(tokens) - 1 - end + position, tier, position))
    return tokens, carried, outputs


def _draws(reads: list[Output]) -> Draws:
    settings = np.array([*zip(*(read[0].filters for read in reads), strict=True)], np.float32)
    keys = np.array([noise_key(sequence.seed, position) for sequence, _, _, position in reads], np.uint64)
    return Draws(settings[0], settings[1].astype(np.int32), settings[2], settings[3], keys)
