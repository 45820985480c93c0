"""Turns a planned step into a batch, runs it on its rung's back end, and reads the results back.

`launch` never waits for a GPU, so the next step can be launched before this one is collected.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from operator import contains

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backends
from tierserve.backends.batch import Batch, SamplingBatch
from tierserve.backends.sampling import KEY_STEP, NOT_FINITE, noise_keys
from tierserve.engine.logit_processing import LogitsProcessor
from tierserve.engine.scoring import Output, Scoring
from tierserve.model.ladder import Ladder
from tierserve.scheduling.kv_cache import KVCache
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.step import Results, Step
from tierserve.scheduling.table import Ints, RequestTable

log = logging.getLogger(__name__)


@dataclass(slots=True)
class LaunchedStep:
    """A launched step. `on_host` has the samples and then the scoring's tensors, and is empty with no outputs."""

    step: Step
    batch: Batch
    draws: SamplingBatch | None
    samples: Tensor | None  # on the device
    scoring: Scoring | None
    errors: dict[Sequence, str]
    on_host: list[Tensor]
    done: torch.cuda.Event | None
    results: Results | None = None  # once it is collected


class Executor:
    def __init__(self, ladder: Ladder, backends: Backends, table: RequestTable, cache: KVCache) -> None:
        self._backends, self._table, self._cache = backends, table, cache
        tiers = ladder.lineup.tiers
        self._levels = np.array([tier.level for tier in tiers])
        self._tops = {tier.rung: tier for tier in tiers}
        self._most_ids = max(tier.vocab_size for tier in tiers)
        self._processor = LogitsProcessor(ladder.top.vocabulary, self._most_ids)
        self._has_horizons = bool(ladder.lineup.short_contexts)
        self._on_gpu = backends.rungs[0].setup.device.type == "cuda"

    def launch(self, step: Step, previous: LaunchedStep | None, while_running: Callable[[], None]) -> LaunchedStep:
        """Calls `while_running` between the forward pass and logit processing, which needs the last step's tokens."""
        backend, runs, table = self._backends.rungs[step.work.rung], step.runs, self._table
        if stale := self._cache.take_stale():
            self._backends.clear(stale)
        owners, rows, positions = _outputs(step)
        tiers = runs.tiers[owners]
        outputs: list[Output] = []
        if step.probing or np.count_nonzero(runs.scored) or np.count_nonzero(table.needs_logits(runs.slots)):
            sequences = [step.sequences[owner] for owner in owners.tolist()]
            outputs = list(zip(sequences, tiers.tolist(), positions.tolist(), strict=True))
        scoring = Scoring.needed(step, outputs, backend.setup.max_outputs)
        if scoring:
            reads, tiers = np.array(scoring.reads).T
            owners, rows, positions = owners[reads], rows[reads], positions[reads]

        batch, carried_over = self._batch(step, rows, tiers, previous)
        logits = backend.forward(batch, carried_over)
        draws = self._draws(runs.slots[owners], positions) if len(rows) else None
        launched = LaunchedStep(step, batch, draws, None, scoring, {}, [], None)
        while_running()
        if draws:
            launched.samples = backend.sample(self._process_logits(logits, outputs, launched), draws)
            launched.on_host = [launched.samples, *(scoring.compute(logits, launched.samples) if scoring else ())]
        return self._copy_to_host(launched)

    def _copy_to_host(self, launched: LaunchedStep) -> LaunchedStep:
        if self._on_gpu:
            launched.on_host = [tensor.to("cpu", non_blocking=True) for tensor in launched.on_host]
            launched.done = torch.cuda.current_stream().record_event()
        return launched

    def collect(self, launched: LaunchedStep) -> Results:
        if launched.results is None:
            if launched.done is not None:
                launched.done.synchronize()
            samples, *scores = [tensor.tolist() for tensor in launched.on_host] or [[]]
            results = Results(samples, {}, launched.errors, [])
            launched.results = launched.scoring.read(results, scores) if launched.scoring else results
        return launched.results

    def repeat(
        self, launched: LaunchedStep, most: int, ahead: int, interrupted: Callable[[], bool]
    ) -> list[LaunchedStep]:
        """Reruns a decode-only step on its own samples, one position further each time, until a sample ends a request.

        The samples of the last `ahead` runs are not waited for.
        """
        stops, launches = [sequence.request.stop_ids for sequence in launched.step.sequences], [launched]
        launched.batch.carried[:] = np.arange(len(stops))
        while len(launches) <= most and not interrupted():
            ids = self.collect(launches[-1 - ahead]).ids if len(launches) > ahead else []
            if NOT_FINITE in ids or any(map(contains, stops, ids)):
                break
            launches.append(self._relaunch(launches[-1]))
        return launches[1:]

    def _relaunch(self, launched: LaunchedStep) -> LaunchedStep:
        backend, batch, draws = self._backends.rungs[launched.step.work.rung], launched.batch, launched.draws
        assert draws
        np.add(batch.starts, 1, out=batch.starts)
        np.add(draws.keys, KEY_STEP, out=draws.keys)
        samples = backend.sample(backend.forward(batch, launched.samples), draws)
        return self._copy_to_host(LaunchedStep(launched.step, batch, draws, samples, None, {}, [samples], None))

    def _batch(self, step: Step, rows: Ints, tiers: Ints, previous: LaunchedStep | None) -> tuple[Batch, Tensor | None]:
        """Also returns the previous step's samples, if this one reads any of them on the device."""
        runs, table, top = step.runs, self._table, self._tops[step.work.rung]
        ends = runs.starts + runs.lengths
        row_ends = runs.lengths.cumsum()
        # Most runs are an answer's last token. If that is still on the device, `carried` stands in for it.
        tokens = np.array([sequence.tokens[-1] for sequence in step.sequences], np.int32).repeat(runs.lengths)
        others = (runs.lengths > 1) | (ends != table.length[runs.slots]) | (table.drafted[runs.slots] > 0)
        for run in others.nonzero()[0].tolist():
            known, first = step.sequences[run].tokens[runs.starts[run] : ends[run]], row_ends[run] - runs.lengths[run]
            tokens[first : first + len(known)] = known
        carried, samples = np.full(len(tokens), -1, np.int32), None
        if previous:
            awaiting = (table.sample_step[runs.slots] == previous.step.number) & (ends == table.length[runs.slots])
            if awaiting.any():
                indices = table.sample_index[runs.slots[awaiting]]
                indices = np.array(previous.scoring.logit_rows)[indices] if previous.scoring else indices
                carried[row_ends[awaiting] - 1], samples = indices, previous.samples
        if top.vocab_size < self._most_ids:  # a rung reads an id that only larger rungs have as its id 0
            tokens[tokens >= top.vocab_size] = 0
            samples = None if samples is None else samples * (samples < top.vocab_size)
        by_run = self._levels[runs.tiers], runs.starts, runs.lengths, runs.page_rows
        levels, starts, lengths, page_rows = np.array(by_run, np.int32)
        pages, stamps = self._cache.table(top.kv_heads, int(ends.max())), self._cache.stamps(runs.page_rows, ends)
        outputs = np.array([rows, self._levels[tiers]], np.int32)
        horizons = table.horizon[runs.slots].astype(np.int32) if self._has_horizons else None
        batch = Batch(
            levels, starts, lengths, pages, tokens, carried, outputs[0], outputs[1], horizons, page_rows, stamps
        )
        return batch, samples

    def _draws(self, slots: Ints, positions: Ints) -> SamplingBatch:
        temperature, top_k, top_p, min_p = self._table.filters.take(slots, 1).astype(np.float32)
        return SamplingBatch(
            temperature, top_k.astype(np.int32), top_p, min_p, noise_keys(self._table.seed[slots], positions)
        )

    def _process_logits(self, logits: Tensor, outputs: list[Output], launched: LaunchedStep) -> Tensor:
        processed, scoring, wanted = logits, launched.scoring, self._table.processes_logits
        for index, (sequence, _, position) in enumerate(outputs):
            if not sequence.ended and wanted[sequence.slot] and position >= sequence.prompt_length:
                processed = logits.clone() if scoring and processed is logits else processed  # scores use raw logits
                row = scoring.logit_rows[index] if scoring else index
                try:
                    self._processor.process(processed[row], sequence, position)
                except Exception as error:  # any failure here ends only this request
                    log.warning("Sampling failed for one request: %s", type(error).__name__)
                    launched.errors[sequence] = f"Sampling failed: {error}"
        return processed


def _outputs(step: Step) -> tuple[Ints, Ints, Ints]:
    """For each output: its run, its row in the step, and the position that it predicts."""
    runs = step.runs
    if runs.decode_only:
        each = np.arange(len(runs.slots))
        return each, each, runs.starts + 1
    counts, ends = runs.scored + runs.sampled, runs.starts + runs.lengths
    owners = np.repeat(np.arange(len(counts)), counts)
    from_end = counts.cumsum()[owners] - np.arange(1, len(owners) + 1)
    if runs.scored.any():  # outputs end their run, unless its last row ends a prompt that gets no answer
        from_end += ((runs.sampled == 0) & (ends == [sequence.prompt_length for sequence in step.sequences]))[owners]
    return owners, runs.lengths.cumsum()[owners] - 1 - from_end, ends[owners] - from_end
