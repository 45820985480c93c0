"""Records each step's results in the sequences and the `Report`, and ends every request exactly once."""

from collections.abc import Iterable
from itertools import compress, count

import numpy as np

from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.scheduling.drafting import Drafter
from tierserve.scheduling.messages import Ending, EndReason, Prefill, Report, Token
from tierserve.scheduling.queues import Queues
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State
from tierserve.scheduling.step import Results, Step


class OutputRecorder:
    def __init__(self, state: State, queues: Queues, drafter: Drafter) -> None:
        self._state, self._table, self._queues, self._drafter = state, state.table, queues, drafter
        self.sequences: dict[int, Sequence] = {}  # by the request's id
        self.truncating: set[Sequence] = set()
        self.foreground = 0  # how many of them have a priority of 0 or below
        self.recorded = 0  # the number of the last step whose results are in
        self.report = Report()

    def open(self, sequence: Sequence) -> None:
        request = sequence.request
        self.sequences[request.id] = sequence
        self._queues.add(sequence)
        self.foreground += request.priority <= 0
        if request.budget.on_miss == "truncate":
            self.truncating.add(sequence)

    def end(
        self,
        sequence: Sequence,
        reason: EndReason,
        message: str = "",
        tier: int | None = None,
        not_finite: bool = False,
    ) -> None:
        if not sequence.ended:
            sequence.ended, request = True, sequence.request
            tier = int(self._table.tier[sequence.slot]) if tier is None else tier
            del self.sequences[request.id]
            self._queues.remove(sequence)
            self._table.free_slot(sequence.slot)
            self.truncating.discard(sequence)
            self.foreground -= request.priority <= 0
            self.report.endings.append(Ending(request.id, reason, tier, message, not_finite))

    def launched(self, step: Step, now: float) -> bool:
        """Advances the sequences before their samples are known. Returns whether the next step may overlap this."""
        table, (slots, tiers, starts, lengths, scored, sampled, _, decode_only) = self._table, step.runs
        table.advanced_at[slots] = now
        if step.drafting:
            table.seen[tiers, slots] = (starts + lengths) * ~self._state.keeps_kv[table.tier[slots], tiers]
            return False
        if decode_only:
            table.computed[slots], writers, outputs = starts + 1, slots, np.arange(len(slots))
        else:
            table.computed[slots] = starts + lengths * (sampled <= 1)  # how many drafts will stand is not known
            writers, outputs = slots[sampled == 1], ((scored + sampled).cumsum() - 1)[sampled == 1]
            table.first_token_at[writers[table.length[writers] == table.prompt[writers]]] = now
        table.length[writers] += 1
        table.sample_step[writers], table.sample_index[writers] = step.number, outputs
        awaited = not decode_only and (scored.any() or sampled.max() > 1)
        return not (awaited or self._drafter.wants_to_draft or np.count_nonzero(table.no_overlap[slots]))

    def record(self, step: Step, results: Results, now: float) -> None:
        runs, report = step.runs, self.report
        self.recorded = step.number
        report.steps += 1
        report.mixed_steps += bool(runs.tiers[0] != runs.tiers[-1])
        report.divergences += results.divergences
        for sequence, message in results.errors.items():
            self.end(sequence, "error", message)
        if step.drafting:
            self._add_drafts(step, results)
        elif runs.decode_only:
            self._emit(zip(step.sequences, runs.tiers.tolist(), count()), results)
        else:
            self._record_mixed(step, results, now)
        # Publishes the blocks that filled. Repeats carry the positions of the step that they repeat, so a block that
        # they fill is published by the next step, which starts on its boundary.
        ends = runs.starts + runs.lengths
        for run in (ends // PAGE_TOKENS > (runs.starts - 1) // PAGE_TOKENS).nonzero()[0].tolist():
            sequence = step.sequences[run]
            if sequence.lease and not step.drafting and ends[run] >= sequence.lease.published + PAGE_TOKENS:
                self._queues.publish(sequence)

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def _add_drafts(self, step: Step, results: Results) -> None:
        for sequence, token in zip(compress(step.sequences, step.runs.sampled), results.ids, strict=True):
            if not sequence.ended:
                sequence.tokens.append(max(token, 0))  # a drafter's failure is only a bad guess
                self._table.drafted[sequence.slot] += 1

    def _record_mixed(self, step: Step, results: Results, now: float) -> None:
        """For a step in which some runs read a prompt or check drafts. Only those few are handled one by one."""
        runs = step.runs
        tiers, firsts = runs.tiers.tolist(), ((runs.scored + runs.sampled).cumsum() - runs.sampled).tolist()
        for run in ((runs.starts < self._table.prompt[runs.slots]) | (runs.sampled > 1)).nonzero()[0].tolist():
            sequence, first, scored = step.sequences[run], firsts[run], int(runs.scored[run])
            if scored and min(results.ids[first - scored : first]) < 0:
                self._fail_not_finite(sequence, tiers[run])
            if not (sequence.ended or sequence.prefill_sent):
                sequence.prompt_scores += [results.scores[index] for index in range(first - scored, first)]
                self._table.score_from[sequence.slot] += scored
                if runs.starts[run] + runs.lengths[run] >= sequence.prompt_length:
                    self._send_prefill(sequence, tiers[run], now)
            if runs.sampled[run] > 1 and not sequence.ended:
                self._check_drafts(sequence, tiers[run], results, first)
        self._emit(compress(zip(step.sequences, tiers, firsts, strict=True), (runs.sampled == 1).tolist()), results)

    def _send_prefill(self, sequence: Sequence, tier: int, now: float) -> None:
        sequence.prefill_sent, self._table.first_token_at[sequence.slot] = True, now
        self.report.prefills.append(
            Prefill(sequence.request.id, tier, sequence.reused, sequence.started_at, sequence.prompt_scores)
        )
        if not sequence.request.max_tokens:
            self.end(sequence, "length", tier=tier)

    def _emit(self, outputs: Iterable[tuple[Sequence, int, int]], results: Results) -> None:
        """Appends and reports the token of each (sequence, tier, output). This is most of a full step's Python."""
        ids, score, report = results.ids, results.scores.get, self.report.tokens.append
        new = tuple.__new__  # a third of the cost of calling Token
        for sequence, tier, output in outputs:
            if sequence.ended:
                continue
            request, tokens, token = sequence.request, sequence.tokens, ids[output]
            if token < 0:
                self._fail_not_finite(sequence, tier)
                continue
            tokens.append(token)
            report(new(Token, (request.id, token, tier, tier < sequence.degraded_below, score(output), sequence.cut)))
            if token in request.stop_ids or len(tokens) - sequence.prompt_length == request.max_tokens:
                self._finish(sequence, tier)

    def _finish(self, sequence: Sequence, tier: int) -> None:
        request, stopped = sequence.request, sequence.tokens[-1] in sequence.request.stop_ids
        if stopped or (request.unlimited and request.stop_ids):  # `max_tokens` hides how long it would have been
            self._state.traffic.answered(len(sequence.tokens) - sequence.prompt_length)
        self.end(sequence, "stop" if stopped else "length", tier=tier)

    def _fail_not_finite(self, sequence: Sequence, tier: int) -> None:
        name = self._state.lineup.tiers[tier].name
        message = f"The logits of tier {name} are not finite for this text. Try another tier, or more bits in --dtype."
        self.end(sequence, "error", message, tier, not_finite=True)

    def _check_drafts(self, sequence: Sequence, tier: int, results: Results, first: int) -> None:
        """Keeps the served tier's samples, up to and including the first that differs from its draft."""
        table, slot = self._table, sequence.slot
        length = int(table.length[slot])
        drafts = sequence.tokens[length:]
        del sequence.tokens[length:]
        table.drafted[slot] = accepted = 0
        for output, draft in enumerate([*drafts, None], first):
            table.computed[slot], table.length[slot] = length + accepted, length + accepted + 1
            self._emit([(sequence, tier, output)], results)
            agreed = draft == results.ids[output]
            accepted += agreed
            if sequence.ended or not agreed:
                break
        if not sequence.ended:
            self._queues.discard_drafts(sequence)
        self._drafter.note_checked(sequence, tier, accepted, rejected=draft is not None and not agreed)
        self.report.drafts.append((tier, len(drafts), accepted))
