"""Records what each step gave the requests, and the one ending that each gets."""

import numpy as np

from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.scheduling.drafting import Drafter
from tierserve.scheduling.messages import Ending, EndReason, Prefill, Report, Token
from tierserve.scheduling.queues import Queues
from tierserve.scheduling.sequence import Sequence
from tierserve.scheduling.state import State
from tierserve.scheduling.step import Results, Step


class Outputs:
    def __init__(self, state: State, queues: Queues, drafter: Drafter) -> None:
        self._state, self._table, self._queues, self._drafter = state, state.table, queues, drafter
        self.sequences: dict[int, Sequence] = {}  # by the request's id
        self.truncating: set[Sequence] = set()
        self.foreground = 0
        self.recorded = 0  # the number of the last step whose results are in
        self.report = Report()

    def open(self, sequence: Sequence) -> None:
        request = sequence.request
        self.sequences[request.id] = sequence
        self._queues.add(sequence)
        self.foreground += request.priority <= 0
        if request.budget.on_miss == "truncate":
            self.truncating.add(sequence)

    def end(self, sequence: Sequence, reason: EndReason, message: str = "", tier: int | None = None) -> None:
        if not sequence.ended:
            sequence.ended, request = True, sequence.request
            tier = int(self._table.tier[sequence.slot]) if tier is None else tier
            del self.sequences[request.id]
            self._queues.remove(sequence)
            self._table.free_slot(sequence.slot)
            self.truncating.discard(sequence)
            self.foreground -= request.priority <= 0
            self.report.endings.append(Ending(request.id, reason, tier, message))

    def launched(self, step: Step, now: float) -> bool:
        """Advances the sequences before their samples are known. Says if another step can be planned so."""
        table, (slots, tiers, starts, lengths, scored, sampled, _, plain) = self._table, step.runs
        table.advanced_at[slots] = now
        if step.drafting:
            table.seen[tiers, slots] = (starts + lengths) * ~self._state.keeps_kv[table.tier[slots], tiers]
            return False
        if plain:
            table.computed[slots], writers, outputs = starts + 1, slots, np.arange(len(slots))
        else:
            table.computed[slots] = starts + lengths * (sampled <= 1)  # how many drafts will stand is not known
            writers, outputs = slots[sampled == 1], ((scored + sampled).cumsum() - 1)[sampled == 1]
            table.first_token_at[writers[table.length[writers] == table.prompt[writers]]] = now
        table.length[writers] += 1
        table.sampled_in[writers], table.sampled_as[writers] = step.number, outputs
        awaited = not plain and (scored.any() or sampled.max() > 1)
        return not (awaited or self._drafter.wants_to_draft or np.count_nonzero(table.careful[slots]))

    def record(self, step: Step, results: Results, now: float) -> None:
        runs, report, ids = step.runs, self.report, results.ids
        self.recorded = step.number
        report.steps += 1
        report.mixed_steps += bool(runs.tiers[0] != runs.tiers[-1])
        report.divergences += results.divergences
        for sequence, message in results.faults.items():
            self.end(sequence, "error", message)
        columns = runs.tiers, runs.starts + runs.lengths, runs.scored, runs.sampled
        output = 0
        for sequence, tier, end, scored, sampled in zip(step.sequences, *(c.tolist() for c in columns), strict=True):
            output += scored + sampled
            if sequence.ended:
                continue
            if step.drafting:
                sequence.tokens += ids[output - sampled : output]
                self._table.drafted[sequence.slot] += sampled
                continue
            if not sequence.announced:
                first = output - sampled
                sequence.prompt_scores += [results.scores[index] for index in range(first - scored, first)]
                self._read_prompt(sequence, tier, end, scored, now)
            if sampled == 1:
                self._emit(sequence, tier, results, output - 1)
            elif sampled:
                self._check_drafts(sequence, tier, results, output - sampled)
            if sequence.lease and end >= sequence.lease.published + PAGE_TOKENS:
                self._queues.publish(sequence)

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def _read_prompt(self, sequence: Sequence, tier: int, end: int, scored: int, now: float) -> None:
        self._table.unscored[sequence.slot] += scored
        if end >= sequence.prompt_length:
            sequence.announced, self._table.first_token_at[sequence.slot] = True, now
            self.report.prefills.append(
                Prefill(sequence.request.id, tier, sequence.reused, sequence.started_at, sequence.prompt_scores)
            )
            if not sequence.request.max_tokens:
                self.end(sequence, "length", tier=tier)

    def _emit(self, sequence: Sequence, tier: int, results: Results, output: int) -> None:
        request, token = sequence.request, results.ids[output]
        sequence.tokens.append(token)
        fields = request.id, token, tier, tier < sequence.degraded_below, results.scores.get(output), sequence.cut
        self.report.tokens.append(tuple.__new__(Token, fields))  # a third of the cost of calling Token
        stopped, written = token in request.stop_ids, len(sequence.tokens) - sequence.prompt_length
        if stopped or written == request.max_tokens:
            if stopped or (request.unlimited and request.stop_ids):  # `max_tokens` hides how long it would have been
                self._state.traffic.answered(written)
            self.end(sequence, "stop" if stopped else "length", tier=tier)

    def _check_drafts(self, sequence: Sequence, tier: int, results: Results, first: int) -> None:
        """Keeps the served tier's samples, up to and including the first that differs from its draft."""
        table, slot = self._table, sequence.slot
        length = int(table.length[slot])
        drafts = sequence.tokens[length:]
        del sequence.tokens[length:]
        table.drafted[slot] = accepted = 0
        for output, draft in enumerate([*drafts, None], first):
            table.computed[slot], table.length[slot] = length + accepted, length + accepted + 1
            self._emit(sequence, tier, results, output)
            agreed = draft == results.ids[output]
            accepted += agreed
            if sequence.ended or not agreed:
                break
        if not sequence.ended:
            self._queues.discard_drafts(sequence)
        self._drafter.checked(sequence, tier, accepted, rejected=draft is not None and not agreed)
        self.report.drafts.append((tier, len(drafts), accepted))
