"""The real server in front of an engine that computes nothing, so that only the HTTP side is measured.

`python -m benchmarks.stand_in` takes the arguments of `tierserve serve`, and --step-ms.
"""

import argparse
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

from tierserve.cli import serve
from tierserve.engine.protocol import Description
from tierserve.errors import TierserveError
from tierserve.model.rungs import open_ladder
from tierserve.scheduling.messages import Admission, Ending, Load, Prefill, Quote, Refusal, Report, Request, Token


@dataclass
class Echoing:
    request: Request
    tier: int
    written: int = 0


class StandIn:
    """Each step takes a fixed time, as on a GPU, and gives every request the next token of its own prompt."""

    def __init__(self, tiers: int, step_seconds: float) -> None:
        self.tiers, self.step_seconds = tiers, step_seconds
        self.running: dict[int, Echoing] = {}
        self.report = Report()
        self.done = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.running)

    def submit(self, requests: list[Request]) -> list[Admission] | Refusal:
        self.running |= {request.id: Echoing(request, request.max_tier) for request in requests}
        return [Admission(request.max_tier, request.max_tokens * self.step_seconds) for request in requests]

    def abort(self, request: int, answered: bool = False) -> None:
        if state := self.running.pop(request, None):
            self.report.endings.append(Ending(request, "aborted", state.tier))

    def step(self, interrupted: object = None) -> Report:
        self.done = max(self.done + self.step_seconds, time.monotonic())  # a GPU works while the last step is sent
        for state in list(self.running.values()):
            self.advance(state)
        time.sleep(max(self.done - time.monotonic(), 0))
        report, self.report = self.report, Report()
        report.steps = 1
        return report

    def advance(self, state: Echoing) -> None:
        request = state.request
        if not state.written:
            self.report.prefills.append(Prefill(request.id, state.tier, 0, time.monotonic(), []))
        token = request.prompt[state.written % len(request.prompt)]
        self.report.tokens.append(Token(request.id, token, state.tier, state.tier < request.max_tier, None))
        state.written += 1
        stopped = token in request.stop_ids
        if stopped or state.written >= request.max_tokens:
            del self.running[request.id]
            self.report.endings.append(Ending(request.id, "stop" if stopped else "length", state.tier))

    def load(self) -> Load:
        counts = Counter(state.tier for state in self.running.values())
        return Load(tuple(counts[tier] for tier in range(self.tiers)), 0, 0.0)

    def quotes(self) -> list[Quote]:
        return [Quote(self.step_seconds, self.step_seconds)] * self.tiers


def launch(kind: type[StandIn], sources: list[str], step_seconds: float) -> tuple[StandIn, Description]:
    ladder = open_ladder(sources)
    lineup = ladder.lineup
    return kind(len(lineup.tiers), step_seconds), Description(
        name=ladder.top.name,
        revision="",
        lineup=lineup,
        vocabulary=ladder.top.vocabulary,
        kv_tokens=(lineup.seq_len,) * len(lineup.tiers),
        backend="stand-in",
        dtype="none",
        device="cpu",
        threads=1,
    )


def main(kind: type[StandIn] = StandIn) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    serve.add_arguments(parser)
    parser.add_argument("--step-ms", type=float, default=1, help="the time that each step takes")
    args = parser.parse_args()
    try:
        serve.serve_engine(args, partial(launch, kind, args.models, args.step_ms / 1000))
    except TierserveError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    from benchmarks import stand_in  # under the name by which the engine's process can import it

    stand_in.main()
