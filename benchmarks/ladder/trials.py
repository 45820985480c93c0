"""The trials. Series that are compared run one after the other, or take turns, because a machine's speed drifts."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from statistics import fmean

from benchmarks.budgets.points import Points
from benchmarks.budgets.replayer import budget
from benchmarks.budgets.trials import LEAST_BUDGETS, ROUTED, idle_latency
from benchmarks.budgets.workloads import BUDGET_MULTIPLE
from benchmarks.ladder import workloads
from benchmarks.ladder.chat_prompts import CHAT_PROMPTS
from benchmarks.ladder.servers import Client, Servers
from tierserve.bench.result import Result
from tierserve.bench.workload import Call, at_rate, lasting, with_budgets, with_fields
from tierserve.model.ladder import WEIGHT_BYTES, Ladder

LLAMA = "llama-server"
STREAMS = 16
MANY_STREAMS_TOKENS = 32
ALONE_SIZES = {1: (32, 24), 8: (4, 8)}  # for each number of streams, the lengths of a prompt and an answer at max
FILL_PROMPT = 256


def pinned(tier: str) -> str:
    return f"pinned {tier}"


def in_turns(names: Sequence[str], turn: int) -> Sequence[str]:
    """Neither side always goes first."""
    return names[::-1] if turn % 2 else names


class Trials:
    def __init__(self, points: Points, servers: Servers, ladder: Ladder, trace: Sequence[Call], text: Path) -> None:
        self.points, self.servers, self.ladder, self.trace, self.text = points, servers, ladder, trace, text
        self.tiers = points.note("tiers", lambda: [tier.name for tier in ladder.lineup.tiers])

    @cached_property
    def conversations(self) -> list[Call]:
        return self._with_budgets(self._real_text(self.trace), "idle_latency")

    def rate(self, series: str, rate: float) -> None:
        def replay() -> list[Result]:
            typical = self.points.note("mean_budget_s", lambda: fmean(map(budget, self.conversations)))
            return self._replay(series, lasting(at_rate(self.conversations, rate), LEAST_BUDGETS * typical))

        self.points.measure(series, rate, replay, self.tiers)

    def lambada(self, path: Path, points: Sequence[tuple[float, str]]) -> None:
        passages = workloads.read_lambada(path, len(self.trace))
        self.points.note("lambada_words", lambda: [word for _, word in passages])
        calls = workloads.questions(passages, self.trace, self.servers.ladder.tokenize)
        calls = self._with_budgets(calls, "lambada_idle_latency")
        for rate, series in points:
            replay = partial(self._replay, series, at_rate(calls, rate))
            self.points.measure(f"LAMBADA, {series}", rate, replay, self.tiers)

    def drafting(self, tokens: int) -> None:
        """Answers end where the model ends them: text that is forced on past its end repeats, and is easy to draft."""
        prompts = [(kind, index, text) for kind, texts in CHAT_PROMPTS.items() for index, text in enumerate(texts)]
        for turn, (kind, index, text) in enumerate(prompts):
            for mode in in_turns(("off", "auto"), turn):
                self._together(f"drafting, {mode}, {kind}, {index}", self._speculating(mode), [_chat(text, tokens)])

    def streams(self, rounds: int) -> None:
        """Only the short prompts, so that most of the time goes to writing, where drafting acts."""
        texts = [text for kind, texts in CHAT_PROMPTS.items() if kind != "rewriting" for text in texts]
        calls = [_chat(texts[index % len(texts)], MANY_STREAMS_TOKENS) for index in range(STREAMS)]
        for turn in range(rounds):
            for mode in in_turns(("off", "auto"), turn):
                self._together(f"streams, {mode}, {turn}", self._speculating(mode), calls)

    def alone(self, rounds: int) -> None:
        for tier, rung, model in zip(self.tiers, self.ladder.rungs, self.servers.models, strict=True):
            last = [self.points.series(f"alone, {side}, {tier}, {rounds - 1}") for side in ("model", "rung")]
            if all(len(runs) == len(ALONE_SIZES) for runs in last):
                continue
            # A small rung writes more, so that its rounds are not too short to time.
            scale = max(round((self.ladder.rungs[-1].parameters / rung.parameters) ** 0.5), 1)
            with ExitStack() as stack:
                sides = {"model": self.servers.alone(model, stack), "rung": self.servers.without_drafting}
                for turn in range(rounds):
                    for streams, (prompt, output) in ALONE_SIZES.items():
                        calls = self._real_text([Call(0, prompt, scale * output)] * streams)
                        for side in in_turns(list(sides), turn):
                            sent = with_fields(calls, tier=tier if side == "rung" else "max")
                            self._together(f"alone, {side}, {tier}, {turn}", sides[side], sent)

    def memory(self) -> None:
        """The server's peak since it started, once the rungs together have written as much KV as the pool holds."""

        def measure() -> dict[str, int]:
            client, pool = self.servers.ladder, self.servers.kv_cache_mb * 2**20
            for tier in self.ladder.lineup.tiers:
                count = ceil(pool / len(self.tiers) / tier.kv_bytes / FILL_PROMPT)
                for result in client.replay([Call(0, FILL_PROMPT, 1, {"tier": tier.name})] * count):
                    if result.status != "ok":
                        raise RuntimeError(f"A request to fill the KV pool failed: {result.error}")
            weights = sum(rung.parameters * WEIGHT_BYTES[rung.dtype] for rung in self.ladder.rungs)
            return {"peak": client.server.peak_memory(), "weights": weights, "kv": pool}

        self.points.note("memory", measure)

    def _real_text(self, calls: Sequence[Call]) -> list[Call]:
        return workloads.with_text(calls, self.text, self.servers.ladder.tokenize)

    def _with_budgets(self, calls: Sequence[Call], name: str) -> list[Call]:
        idle = self.points.idle_latency(lambda: idle_latency(self.servers.without_drafting.replay, calls), name)
        return with_budgets(calls, idle, BUDGET_MULTIPLE)

    def _replay(self, series: str, calls: Sequence[Call]) -> list[Result]:
        if series == LLAMA:
            return self.servers.llama.replay(calls)
        fields = {} if series == ROUTED else {"tier": series.removeprefix(pinned(""))}
        return self.servers.ladder.replay(with_fields(calls, **fields))

    def _speculating(self, mode: str) -> Client:
        return self.servers.without_drafting if mode == "off" else self.servers.ladder

    def _together(self, label: str, client: Client, calls: Sequence[Call]) -> None:
        self.points.measure(label, len(calls), partial(client.replay, calls, stream=True), self.tiers, "concurrency")


def _chat(text: str, tokens: int) -> Call:
    return Call(0, 1, tokens, {"messages": [{"role": "user", "content": text}], "tier": "max", "ignore_eos": None})
