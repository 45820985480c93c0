"""The acceptance rate and the speed-up of drafting on story openings, for one stream at the top tier, over HTTP.

It suits a model with no chat template, such as the bundled supernet. `benchmarks.ladder` times drafting in chat.
"""

import argparse
import asyncio
import json
from contextlib import ExitStack

from benchmarks.harness import Server, serve
from tierserve.bench.client import Target
from tierserve.bench.load import replay
from tierserve.bench.result import Result
from tierserve.bench.workload import Call

OPENINGS = ["Once upon a time", "One day, a little dog", "Lily and Tom went to the", "The old king was sad because"]
MODES = ("off", "on", "auto")


def drafts(server: Server) -> tuple[float, float]:
    """Tokens drafted and tokens accepted so far."""
    metrics = server.metrics()
    names = ("tierserve_draft_tokens_total", "tierserve_accepted_draft_tokens_total")
    drafted, accepted = (sum(value for key, value in metrics.items() if key.startswith(name)) for name in names)
    return drafted, accepted


def measure(servers: dict[str, Server], temperature: float, tokens: int, rounds: int) -> None:
    before = {mode: drafts(server) for mode, server in servers.items()}
    results: dict[str, list[Result]] = {mode: [] for mode in servers}
    for seed, opening in enumerate(OPENINGS * rounds):
        call = Call(0, 1, tokens, {"prompt": opening, "temperature": temperature, "seed": seed, "tier": "max"})
        for mode, server in servers.items():
            [result] = asyncio.run(replay(Target(server.url, stream=False, keep_text=True), [call]))
            if result.status != "ok":
                raise RuntimeError(f"A request failed: {result.error}")
            results[mode].append(result)
    seconds = {mode: sum(result.latency for result in results[mode]) for mode in servers}
    for mode, server in servers.items():
        drafted, accepted = (now - then for now, then in zip(drafts(server), before[mode], strict=True))
        figures = {
            "temperature": temperature,
            "speculate": mode,
            "tokens_per_second": round(sum(result.tokens for result in results[mode]) / seconds[mode]),
            "speed_up": round(seconds["off"] / seconds[mode], 2),
            "drafted": round(drafted),
            "acceptance": round(accepted / drafted, 3) if drafted else None,
            "same_text": [result.text for result in results[mode]] == [result.text for result in results["off"]],
        }
        print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="*", help="a supernet or the rungs of a ladder; by default, the bundled supernet"
    )
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    flags = [*args.model, "--no-prefix-cache", "--log-level", "warning"]
    with ExitStack() as stack:
        servers = {mode: stack.enter_context(serve(*flags, "--speculate", mode)) for mode in MODES}
        for temperature in (0.0, 1.0):
            measure(servers, temperature, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
