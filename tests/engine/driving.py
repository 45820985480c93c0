"""Builds engines on the golden checkpoints, and runs requests through them."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count

import torch

from tests.backends.contract import GOLDEN
from tierserve.backends.base import Setup
from tierserve.backends.choose import build_backends
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Request, Sampling

GREEDY = Sampling(temperature=0)
_ids = count()


def make_engine(case="shell", backend="native", dtype="float32", **settings):
    return ladder_engine(Ladder.of([Rung(open_model(str(GOLDEN / case)), dtype)]), backend, **settings)


def ladder_engine(
    ladder, backend="native", device="cpu", pages=2048, rows=256, outputs=64, clock=time.monotonic, **config
):
    setup = Setup(torch.device(device), ladder.rungs[-1].dtype, 1, pages, rows, outputs, ladder.top.vocabulary.size)
    config = replace(EngineConfig(calibrate=False, speculate="off"), **config)
    return Engine(ladder, config, build_backends(ladder, setup, backend), clock)


def move(engine, asked, tier):
    """Moves a request as the router would, and keeps the router from moving it back."""
    scheduler = engine.scheduler
    sequence = scheduler.outputs.sequences[asked.id]
    scheduler.table.allowed[:, sequence.slot] = [each.index == tier for each in engine.lineup.tiers]
    scheduler.move(sequence, tier, time.monotonic())


def audit(engine):
    running = engine.scheduler.queues.running
    engine.scheduler.cache.audit([lease for each in running for lease in (each.lease, each.draft_lease) if lease])


def expected(case):
    return json.loads((GOLDEN / case / "expected.json").read_text())


def request(prompt, tier, max_tokens=24, **fields):
    defaults = {"min_tier": tier, "max_tier": tier, "arrival": time.monotonic(), "sampling": GREEDY}
    return Request(id=next(_ids), prompt=list(prompt), max_tokens=max_tokens, **defaults | fields)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    prefill: object = None
    ending: object = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def logprobs(self):
        return [token.score.logprob for token in self.tokens]


class Transcript:
    def __init__(self, engine, interrupted=None):
        self.engine, self.interrupted, self.answers, self.reports = engine, interrupted, defaultdict(Answer), []

    def step(self):
        self.reports.append(report := self.engine.step(self.interrupted))
        for prefill in report.prefills:
            assert self.answers[prefill.request].prefill is None
            self.answers[prefill.request].prefill = prefill
        for token in report.tokens:
            assert self.answers[token.request].prefill
            assert self.answers[token.request].ending is None
            self.answers[token.request].tokens.append(token)
        for ending in report.endings:
            assert self.answers[ending.request].ending is None
            self.answers[ending.request].ending = ending

    def finish(self, requests):
        while self.engine.busy:
            self.step()
        self.engine.scheduler.cache.audit([])
        return [self.answers[each.id] for each in requests]


def run(engine, requests):
    engine.submit(requests)
    return Transcript(engine).finish(requests)
