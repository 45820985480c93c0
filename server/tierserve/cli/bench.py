"""Load any OpenAI-compatible server with a trace, random arrivals or a fixed number of clients."""

import argparse
import json
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tierserve.errors import TierserveError

_Number = TypeVar("_Number", int, float)


def _at_least(kind: Callable[[str], _Number], least: float, rule: str) -> Callable[[str], _Number]:
    def number(text: str) -> _Number:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {rule}, not {text}")
        return kind(text)

    return number


def _field(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"must look like NAME=VALUE, not {text}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:  # a bad port raises
        raise argparse.ArgumentTypeError(f"must look like http://HOST:PORT, not {text}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, size = _at_least(int, 1, "1 or more"), _at_least(float, 1e-9, "above zero")

    add = parser.add_argument_group("the server").add_argument
    add("--url", type=_url, default="http://127.0.0.1:8000", help="its address (default: %(default)s)")
    add("--model", help="the model to ask for (default: the first that it lists)")
    add("--api-key", metavar="KEY", help="its key (default: $TIERSERVE_API_KEY)")
    add(
        "--prompt-as",
        choices=["ids", "text", "chat"],
        default="ids",
        help="token ids have exact lengths; text and chat suit servers that take no ids (default: %(default)s)",
    )
    add("--no-stream", action="store_true", help="ask for whole replies: less CPU, but no first-token times")
    add("--timeout", type=size, default=600, metavar="S", help="seconds until a request fails (default: %(default)s)")

    add = parser.add_argument_group("the requests").add_argument
    add("--requests", type=count, default=300, metavar="N", help="how many at each load (default: %(default)s)")
    add("--trace", type=Path, metavar="CSV", help="take times and sizes from TIMESTAMP,ContextTokens,GeneratedTokens")
    add(
        "--skip",
        type=_at_least(int, 0, "0 or more"),
        default=0,
        metavar="N",
        help="rows of the trace to pass over (default: %(default)s)",
    )
    for part, tokens in (("prompt", 64), ("output", 32)):
        divides = f"divides the trace's {part} lengths (default: %(default)s)"
        add(f"--{part}-divisor", type=size, default=1, metavar="X", help=divides)
        length = f"length of each {part} with no trace (default: %(default)s)"
        add(f"--{part}-tokens", type=count, default=tokens, metavar="N", help=length)
    add(
        "--field",
        type=_field,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="add to each body, such as on_budget_miss=reject; null removes a field; repeatable",
    )

    group = parser.add_argument_group("the load (default: the trace's own times, or else 8 clients)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--rate", type=size, nargs="+", metavar="R", help="open loop: mean requests a second; a run for each")
    add("--concurrency", type=count, nargs="+", metavar="N", help="closed loop: clients at once; a run for each")
    add = group.add_argument
    add("--burst", type=_at_least(float, 1, "1 or more"), metavar="X", help="add a burst of X times the mean rate")
    add("--burst-seconds", type=size, default=2, metavar="S", help="how long it lasts (default: %(default)s)")

    group = parser.add_argument_group("budgets and tiers (default: no budget)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--budget-ms", type=size, metavar="MS", help="one latency budget for every request")
    add("--budget-multiple", type=size, metavar="X", help="allow each request X times its idle latency at the top tier")
    group.add_argument("--tier", nargs="+", help="a series for each, such as: auto max low (default: name no tier)")

    add = parser.add_argument_group("the report (a table is always printed)").add_argument
    add("--label", help="a name for the series (default: the tier, or else the model)")
    add("--json", type=Path, metavar="FILE", help="save the summaries and every request's result")
    add("--plot", type=Path, metavar="FILE", help="draw budgets kept and the tier mix against load: .png, .svg or .pdf")
    add("--from-json", type=Path, nargs="+", metavar="FILE", help="send nothing, and report on these saved runs")


def run(args: argparse.Namespace) -> None:
    from tierserve.bench.store import load_runs, save_runs
    from tierserve.bench.summary import table
    from tierserve.cli.bench_sweep import sweep

    _check(args)
    args.api_key = args.api_key or os.environ.get("TIERSERVE_API_KEY")
    settings = json.loads(json.dumps(vars(args), default=lambda value: str(value) if isinstance(value, Path) else None))
    runs = []
    try:
        for finished in (r for path in args.from_json for r in load_runs(path)) if args.from_json else sweep(args):
            runs.append(finished)
    finally:  # a sweep that is interrupted still reports the runs that it finished
        if runs:
            print(table(runs))
        if runs and args.json:
            save_runs(args.json, runs, {name: value for name, value in settings.items() if name != "api_key"})
        if runs and args.plot:
            from tierserve.bench.plot import plot

            plot(runs, args.plot)


def _check(args: argparse.Namespace) -> None:
    """Finds now what would otherwise fail after a long run."""
    if args.burst and (args.concurrency or not (args.rate or args.trace)):
        raise TierserveError("--burst needs arrival times: give --rate or --trace, and no --concurrency.")
    for path in filter(None, [args.json, args.plot]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise TierserveError(f"Cannot write {path}. Name a file in a folder that exists.")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TierserveError(f"--plot must end in .png, .svg or .pdf, and {args.plot} does not.")
    if args.plot and not find_spec("matplotlib"):
        raise TierserveError("--plot needs matplotlib: pip install matplotlib")
