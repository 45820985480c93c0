"""Requests of every kind, good and bad, for the soak."""

import random
from typing import Any, Literal, NamedTuple

import orjson

from tierserve.bench.workload import PLAIN_IDS
from tierserve.serving import limits

WORDS = "once upon a time the little fox saw an old tree and ran home naïve 森 🦊".split()  # noqa: SIM905
OPENINGS = ("", "", "Tell a story about a kind dragon who lives by the sea and is afraid of the water. ")
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 8}}, "required": ["name"]}

FEATURES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"n": 2},
    {"stop": [".", " the"]},
    {"ignore_eos": True},
    {"tier_logprobs": True},
    {"priority": 1},
    {"logit_bias": {"40": 5}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
MALFORMED = [
    b"",
    b'{"prompt": "cut off',
    b'{"prompt": "\xff\xfe"}',
    b'{"prompt": "\\ud800"}',
    b'{"temperature": NaN}',
    b"[" * 2000 + b"]" * 2000,
    *map(
        orjson.dumps,
        [
            ["not", "an", "object"],
            {"prompt": {"text": 1}},
            {"prompt": [-1]},
            {"prompt": [2**31]},
            {"prompt": [[]] * (limits.MAX_CHOICES + 1)},
            {"prompt": "hello", "max_tokens": 10**9},
            {"prompt": "hello", "max_tokens": 10**9, "stream": True},
            {"tier": "enormous"},
            {"model": "another"},
            {"min_tier": "max", "max_tier": "low"},
            {"latency_budget_ms": -1},
            {"n": limits.MAX_N + 1},
            {"stop": ["stop"] * (limits.MAX_STOPS + 1)},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dragon"}}}},
        ],
    ),
]


class Errand(NamedTuple):
    kind: Literal["good", "malformed", "abandoned"]
    route: str
    body: bytes
    patience: float | None = None  # seconds after which its client hangs up; a stream's does at the first token


def errands(rng: random.Random, count: int, tiers: list[str], doomed: str) -> list[Errand]:
    """A tenth malformed and a tenth abandoned. The abandoned are on the tier `doomed`, and the rest on `tiers`."""
    tenth = count // 10
    found = [Errand("malformed", "completions", rng.choice(MALFORMED)) for _ in range(tenth)]
    found += [_abandoned(rng, doomed) for _ in range(tenth)]
    found += [_good(rng, tiers) for _ in range(count - 2 * tenth)]
    rng.shuffle(found)
    return found


def _text(rng: random.Random) -> str:
    return rng.choice(OPENINGS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 7)))


def _abandoned(rng: random.Random, tier: str) -> Errand:
    stream = rng.random() < 0.5
    body = {"prompt": _text(rng), "max_tokens": 120, "ignore_eos": True, "tier": tier, "stream": stream}
    return Errand("abandoned", "completions", orjson.dumps(body), None if stream else rng.uniform(0.001, 0.1))


def _good(rng: random.Random, tiers: list[str]) -> Errand:
    inputs: list[dict[str, Any]] = [
        {"messages": [{"role": "user", "content": _text(rng)}]},
        {"prompt": _text(rng)},
        {"prompt": [_text(rng), _text(rng)]},
        {"prompt": _text(rng), "echo": True, "logprobs": 3},
        {"prompt": rng.choices(PLAIN_IDS, k=rng.randint(1, 60))},
    ]
    fields = rng.choice(inputs) | {"max_tokens": rng.randint(1, 24), "seed": rng.getrandbits(32)}
    if rng.random() < 0.5:
        fields["tier"] = rng.choice(tiers)
    else:
        fields |= {"min_tier": tiers[0], "max_tier": tiers[-1], "latency_budget_ms": 10 ** rng.uniform(1, 3.5)}
        fields["on_budget_miss"] = rng.choice(["best_effort", "reject", "truncate"])
    if rng.random() < 0.5:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    for feature in rng.sample(FEATURES, rng.randint(0, 2)):
        fields |= feature
    if "response_format" in fields:  # a grammar decides when its text ends
        fields.pop("ignore_eos", None)
        fields.pop("stop", None)
    return Errand("good", "chat/completions" if "messages" in fields else "completions", orjson.dumps(fields))
