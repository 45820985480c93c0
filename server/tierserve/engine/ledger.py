"""Keeps the books of the admitted requests: what each step gave them, and the one ending that each gets."""

from tierserve.engine.roster import Roster
from tierserve.engine.sequence import Plan, Results, Run, Sequence
from tierserve.engine.speculation import Speculator
from tierserve.model.kv_layout import PAGE_TOKENS
from tierserve.scheduling.messages import Ending, EndReason, Prefill, Report, Token
from tierserve.scheduling.router import Router

UNKNOWN = 0  # holds the place of a token that is launched but not yet read


class Ledger:
    def __init__(self, roster: Roster, router: Router, speculator: Speculator) -> None:
        self._roster, self._router, self._speculator = roster, router, speculator
        self.sequences: dict[int, Sequence] = {}
        self.truncating: set[Sequence] = set()
        self.foreground = 0
        self.report = Report()

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.report.endings)

    def open(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.id] = sequence
        self._roster.add(sequence)
        self.foreground += not sequence.background
        if sequence.budget.on_miss == "truncate":
            self.truncating.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self.sequences.get(request_id):
            self.end(sequence, "aborted")

    def launched(self, plan: Plan, now: float) -> bool:
        """Advances the sequences before their samples are known. Says if another step can be planned so."""
        output, blind = 0, not plan.drafting and not self._speculator.keen
        for sequence, _, _, length, scored, sampled in plan.runs:
            sequence.advanced_at = now
            output += scored + sampled
            if plan.drafting:
                continue
            sequence.computed += length
            if sampled == 1:
                sequence.tokens.append(UNKNOWN)
                sequence.generated += 1
                sequence.awaited = output - 1
            if scored or sampled > 1 or sequence.stepwise:
                blind = False
        return blind

    def record(self, plan: Plan, results: Results, now: float) -> None:
        self.report.steps += 1
        self.report.mixed_steps += plan.runs[0].tier != plan.runs[-1].tier
        self.report.divergences += results.divergences
        for agreed in results.agreements:
            self._speculator.note(agreed)
        for sequence, message in results.faults.items():
            self.end(sequence, "error", message)
        output = 0
        for run in plan.runs:
            sequence, _, start, length, scored, sampled = run
            output += scored + sampled
            if sequence.ended:
                continue
            if plan.drafting:
                sequence.tokens.append(results.ids[output - 1])
                sequence.drafted += 1
                continue
            if not sequence.announced:
                self._read_prompt(run, results, output - sampled, now)
            if sampled == 1:
                sequence.tokens[start + length] = results.ids[output - 1]
                if len(sequence.tokens) == start + length + 1:
                    sequence.awaited = -1
                self._emit(run, start + length, results, output - 1, now)
            elif sampled:
                self._verify(run, results, output - sampled, now)
            if sequence.lease and start + length >= sequence.lease.published + PAGE_TOKENS:
                self._roster.publish(sequence, start + length)

    def end(self, sequence: Sequence, reason: EndReason, message: str = "") -> None:
        if not sequence.ended:
            sequence.ended = True
            del self.sequences[sequence.request.id]
            self._roster.remove(sequence)
            self.truncating.discard(sequence)
            self.foreground -= not sequence.background
            self.report.endings.append(Ending(sequence.request.id, reason, sequence.tier, message))

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        return report

    def _read_prompt(self, run: Run, results: Results, first_sampled: int, now: float) -> None:
        sequence = run.sequence
        sequence.prompt_scores += [
            results.scores[output] for output in range(first_sampled - run.scored, first_sampled)
        ]
        if run.start + run.length >= sequence.prompt_length:
            sequence.announced, sequence.first_token_at = True, now
            self.report.prefills.append(
                Prefill(sequence.request.id, run.tier, sequence.reused, sequence.started_at, sequence.prompt_scores)
            )
            if not sequence.max_tokens:
                self._roster.publish(sequence, sequence.prompt_length)
                self.end(sequence, "length")

    def _emit(self, run: Run, position: int, results: Results, output: int, now: float) -> None:
        sequence, token = run.sequence, results.ids[output]
        request = sequence.request
        degraded = run.tier < sequence.idle_tier and sequence.priority <= 0
        self.report.tokens.append(Token(request.id, token, run.tier, degraded, results.scores.get(output)))
        stopped = token in request.stop_ids
        if stopped or position + 1 - sequence.prompt_length == sequence.max_tokens:
            self._roster.publish(sequence, position)
            self._router.learn(sequence, now)
            sequence.tier = run.tier  # a move since the launch wrote nothing
            self.end(sequence, "stop" if stopped else "length")

    def _verify(self, run: Run, results: Results, first: int, now: float) -> None:
        """Keeps the served tier's samples, up to and including the first that differs from its draft."""
        sequence = run.sequence
        drafts = sequence.tokens[run.start + 1 :]
        del sequence.tokens[run.start + 1 :]
        sequence.drafted = accepted = 0
        for output, draft in enumerate([*drafts, None], first):
            sequence.computed = len(sequence.tokens)
            sequence.tokens.append(results.ids[output])
            sequence.generated += 1
            self._emit(run, sequence.computed, results, output, now)
            agreed = draft == results.ids[output]
            accepted += agreed
            if draft is not None:
                self._speculator.note(agreed)
            if sequence.ended or not agreed:
                break
        self.report.drafts.append((run.tier, len(drafts), accepted))
