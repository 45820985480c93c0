"""Simulators for the tests of scheduling."""

from dataclasses import replace
from functools import cache

from benchmarks.budgets.drive import drive, to_request
from benchmarks.budgets.simulator import MACHINES, Machine, Simulator, smollm2_shapes
from tierserve.bench.workload import Call
from tierserve.engine.config import EngineConfig
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model

TIERS = ["low", "medium", "high", "extra", "max"]
STEADY = replace(MACHINES["cpu"], noise=0.03, drift=0)


@cache
def ladder_of(family, losses=None):
    if family == "ladder":
        return smollm2_shapes()
    if family == "precisions":
        small, large, _ = smollm2_shapes().rungs
        return Ladder.of([small, large, replace(large, dtype="bfloat16")])
    model = open_model(f"random:{family}-119m-285m")
    if losses:
        model = replace(model, spec=replace(model.spec, tier_losses=dict(zip(model.spec.trained, losses, strict=True))))
    return Ladder.of([Rung(model)])


def simulator(family="shell", machine: Machine = STEADY, frames=None, losses=None, **config):
    return Simulator(ladder_of(family, losses), EngineConfig(**{"speculate": "off"} | config), machine, frames=frames)


@cache
def alone(tier, prompt=64, output=32, family="shell"):
    """Milliseconds on an idle server."""
    return 1000 * drive(simulator(family), [Call(0, prompt, output, {"tier": tier})])[0].latency


def submit(engine, *calls):
    return engine.submit([to_request(call, engine.lineup, call.prompt_ids(), engine.now) for call in calls])
