"""Shows what is lost without each constant of the policy, in the simulator. The same seeds give the same table."""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from math import inf
from statistics import fmean

from benchmarks.budgets.drive import drive
from benchmarks.budgets.simulator import MACHINES, Simulator, smollm2_shapes
from benchmarks.budgets.trials import idle_latency
from benchmarks.budgets.workloads import like_the_trace
from benchmarks.figures import markdown
from tierserve.bench.result import Result
from tierserve.bench.workload import Call, at_rate, merge, with_budgets, with_fields
from tierserve.engine.config import EngineConfig
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.policy import Policy

Measure = Callable[[Sequence[Result]], str]
REPLY = 0.005  # seconds from a last token to its client, which the simulator leaves out


@dataclass(frozen=True)
class Trial:
    constant: str
    without: float  # the value that switches it off
    about: str
    calls: Callable[[], Sequence[Call]]
    measure: Measure
    machine: str = "cpu"
    ladder: bool = False
    max_running: int = 256

    def run(self, policy: Policy) -> str:
        config = EngineConfig(speculate="off", max_running=self.max_running, policy=policy)
        return self.measure(drive(Simulator(_model(self.ladder), config, MACHINES[self.machine]), self.calls()))


@cache
def _model(ladder: bool) -> Ladder:
    return smollm2_shapes() if ladder else Ladder.of([Rung(open_model("random:shell-119m-285m"))])


@cache
def traffic(load: float, count: int = 200, ladder: bool = False, outputs: float = 16) -> list[Call]:
    """`load` requests for each mean latency at max, each allowed twice its own."""
    calls = like_the_trace(count, 32, outputs)
    simulator = Simulator(_model(ladder), EngineConfig(speculate="off"))
    idle = idle_latency(lambda probe: drive(simulator, probe), calls)
    mean = fmean(idle(call.prompt_length, call.output) for call in calls)
    return at_rate(with_budgets(calls, idle, 2), load / mean)


def flood() -> list[Call]:
    return with_fields(traffic(14, 400), on_budget_miss="reject")


def beside_long_prompts() -> list[Call]:
    calls = traffic(2)
    return merge(calls, [Call(second, 1500, 1) for second in range(0, int(calls[-1].arrival), 2)])


def unknown_lengths() -> list[Call]:
    """Each token ends its answer with a chance of about one in 25."""
    rng, ending = random.Random(0), {"stop_token_ids": range(32, 40), "max_tokens": None, "latency_budget_ms": 1500}
    return [Call(2 * n + rng.random(), 24, 500, ending) for n in range(120)]


def kept(results: Sequence[Result]) -> str:
    served = [result for result in results if result.status == "ok" and result.kept is not None]
    return f"{fmean(replace(result, latency=result.latency + REPLY).kept or False for result in served):.1%}"


def changes(results: Sequence[Result]) -> str:
    return f"{fmean(result.tier_changes for result in results):.2f}"


def most_changes(results: Sequence[Result]) -> str:
    return str(max(result.tier_changes for result in results))


def wait(results: Sequence[Result]) -> str:
    return f"{max(result.latency for result in results if result.kept is None):.1f} s"


TRIALS = (
    Trial("cushion", 0, "Promises kept in a flood", flood, kept),
    Trial("safety", 0, "Promises kept in a flood, on a noisy machine", flood, kept, "noisy cpu"),
    Trial("hysteresis", 0, "Mean changes of tier, on a noisy machine", lambda: traffic(0.7), changes, "noisy cpu"),
    Trial(
        "moves", 99, "Most changes in a long answer", lambda: traffic(1.5, 40, outputs=1), most_changes, "halving cpu"
    ),
    Trial("pace", 0, "Budgets kept just past the limit", lambda: traffic(7, 400), kept),
    Trial("step_share", inf, "Budgets kept beside long prompts", beside_long_prompts, kept),
    Trial("memory", 2, "Budgets kept with no `max_tokens`", unknown_lengths, kept, ladder=True),
    Trial("length_quantile", 0, "Budgets kept with no `max_tokens`", unknown_lengths, kept, ladder=True),
    Trial(
        "turn_share",
        0,
        "Wait of background work",
        lambda: merge(traffic(7, 400), [Call(1, 8, 2, {"priority": 1})]),
        wait,
    ),
    Trial("reviews", 1, "Budgets kept when the speed halves", lambda: traffic(1.5), kept, "halving cpu"),
    Trial(
        "patience",
        3600,
        "Wait for a place, with no budget",
        lambda: merge(traffic(5, 1000), [Call(5, 8, 2)]),
        wait,
        max_running=2,
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [field.name for field in fields(Policy)]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    chosen, policy, rows = parser.parse_args().only, Policy(), []
    for trial in TRIALS:
        if trial.constant in chosen:
            figures = (trial.run(each) for each in (policy, replace(policy, **{trial.constant: trial.without})))
            rows.append([f"`{trial.constant}`", f"{getattr(policy, trial.constant):g}", trial.about, *figures])
    print(markdown(["Constant", "Value", "Measure", "With", "Without"], rows))


if __name__ == "__main__":
    main()
