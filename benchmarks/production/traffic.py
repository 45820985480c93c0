"""Requests in all four protocols, good and bad, for the soak."""

import random
from typing import Any, Literal, NamedTuple

import orjson

from tierserve.bench.workload import PLAIN_IDS
from tierserve.serving import limits

Json = dict[str, Any]

ROUTES = ("completions", "chat/completions", "responses", "messages")
TOOL_SHARE = 0.25  # of the conversations
WORDS = "once upon a time the little fox saw an old tree and ran home naïve 森 🦊".split()  # noqa: SIM905
OPENINGS = ("", "", "Tell a story about a kind dragon who lives by the sea and is afraid of the water. ")
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 8}}, "required": ["name"]}

FEATURES: list[Json] = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"stop": [".", " the"]},
    {"ignore_eos": True},
    {"priority": 1},
    {"logit_bias": {"40": 5}},
    {"response_format": None},  # filled in below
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
    found = [Errand("malformed", rng.choice(ROUTES), rng.choice(MALFORMED)) for _ in range(tenth)]
    found += [_abandoned(rng, doomed) for _ in range(tenth)]
    found += [_good(rng, tiers) for _ in range(count - 2 * tenth)]
    rng.shuffle(found)
    return found


def saying(route: str, text: str, max_tokens: int) -> Json:
    """The least that each protocol needs."""
    if route == "completions":
        return {"prompt": text, "max_tokens": max_tokens}
    if route == "responses":
        return {"input": text, "max_output_tokens": max_tokens}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}


def _text(rng: random.Random) -> str:
    return rng.choice(OPENINGS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 7)))


def _abandoned(rng: random.Random, tier: str) -> Errand:
    route, stream = rng.choice(ROUTES), rng.random() < 0.5
    body = saying(route, _text(rng), 120) | {"ignore_eos": True, "tier": tier, "stream": stream}
    return Errand("abandoned", route, orjson.dumps(body), None if stream else rng.uniform(0.001, 0.1))


def _good(rng: random.Random, tiers: list[str]) -> Errand:
    route = rng.choice(ROUTES)
    fields = saying(route, _text(rng), rng.randint(1, 24)) | {"seed": rng.getrandbits(32)}
    if route == "completions":
        ids = rng.choices(PLAIN_IDS, k=rng.randint(1, 60))
        fields |= rng.choice([{}, {"prompt": [_text(rng), _text(rng)]}, {"echo": True, "logprobs": 3}, {"prompt": ids}])
    elif rng.random() < TOOL_SHARE:
        fields |= _with_tools(route, _text(rng), forced=rng.random() < 0.5, called=rng.random() < 0.5)
    if rng.random() < 0.5:
        fields["tier"] = rng.choice(tiers)
    else:
        fields |= {"min_tier": tiers[0], "max_tier": tiers[-1], "latency_budget_ms": 10 ** rng.uniform(1, 3.5)}
        fields["on_budget_miss"] = rng.choice(["best_effort", "reject", "truncate"])
    has_choices = route.endswith("completions")
    if rng.random() < 0.5:
        fields |= {"stream": True} | ({"stream_options": {"include_usage": True}} if has_choices else {})
    for feature in rng.sample(FEATURES + [{"n": 2}] * has_choices, rng.randint(0, 2)):
        fields |= feature
    if "response_format" in fields:  # a new one, so that the caches of grammars fill early and then turn over
        schema = SCHEMA | {"properties": {**SCHEMA["properties"], str(fields["seed"]): {"type": "null"}}}
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if "response_format" in fields or "tools" in fields:  # a grammar decides when its text ends
        fields.pop("ignore_eos", None)
        fields.pop("stop", None)
    return Errand("good", route, orjson.dumps(fields))


def _with_tools(route: str, text: str, *, forced: bool, called: bool) -> Json:
    """Offers a tool. If it was `called`, the conversation has that call and its result."""
    tool, arguments, said = (
        {"name": "greet", "parameters": SCHEMA},
        '{"name": "Tom"}',
        {"role": "user", "content": text},
    )
    history: list[Json]
    if route == "messages":
        history = [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "greet", "input": {"name": "Tom"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "done"}]},
        ]
        offer = {
            "tools": [{"name": "greet", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any" if forced else "auto"},
        }
        return {"messages": [said, *history * called], **offer}
    choice = {"tool_choice": "required" if forced else "auto"}
    if route == "responses":
        history = [
            {"type": "function_call", "call_id": "1", "name": "greet", "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "done"},
        ]
        return {"input": [said, *history * called], "tools": [tool], **choice}
    history = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "greet", "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    return {"messages": [said, *history * called], "tools": [{"function": tool}], **choice}
