"""Turns the options of `tierserve bench` into runs, and shows their progress."""

import argparse
import resource
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import uvloop
from tqdm import tqdm

from tierserve.bench import workload
from tierserve.bench.client import Target
from tierserve.bench.load import model_contexts, probe_idle, replay, saturate, tier_names
from tierserve.bench.result import BUDGET_FIELDS, Result
from tierserve.bench.summary import Run, summarize
from tierserve.bench.trace import read_trace
from tierserve.bench.workload import Call
from tierserve.errors import TierserveError

_NOTABLE_LAG = 0.05  # seconds


def sweep(args: argparse.Namespace) -> Iterator[Run]:
    """A run for each load and tier. The tiers take turns at each load, so that a machine's drift touches all alike."""
    calls = _read_calls(args)
    target = Target(args.url, args.model, args.api_key, not args.no_stream, args.prompt_as, args.timeout)
    contexts = uvloop.run(model_contexts(target))
    target = replace(target, model=target.model or next(iter(contexts), None))
    _check_fit(calls, contexts.get(target.model or ""))
    tiers = uvloop.run(tier_names(target))
    series = {
        _label(args, target, tier): workload.with_fields(calls, tier=tier) if tier else calls
        for tier in args.tier or [None]
    }
    for first, *_ in series.values():
        _warm_up(target, first)
    if args.budget_multiple:
        _say("Timing the idle server, to set the budgets.")
        unbudgeted = {**calls[0].fields, **dict.fromkeys((*BUDGET_FIELDS, "min_tier", "max_tier"))}
        pinned = {"tier": tiers[-1], "model": None} if tiers else {}
        idle = uvloop.run(probe_idle(target, calls, **{**unbudgeted, **pinned}))
        series = {label: workload.with_budgets(own, idle, args.budget_multiple) for label, own in series.items()}

    _allow_many_sockets()
    open_loop = args.rate or (args.trace and not args.concurrency)
    loads = (args.rate or [workload.mean_rate(calls)]) if open_loop else (args.concurrency or [8])
    for load in loads:
        for label, own in series.items():
            own = workload.at_rate(own, load) if open_loop else own
            own = workload.with_bursts(own, args.burst, args.burst_seconds) if args.burst else own
            title = f"{label}, {load:.4g} {'a second' if open_loop else 'at once'}"
            results = _measure(target, own, None if open_loop else int(load), title)
            run = Run(label, load, summarize(results, tiers), results, "rate" if open_loop else "concurrency")
            _warn(run)
            yield run


def _read_calls(args: argparse.Namespace) -> list[Call]:
    if args.trace:
        divisors = {"prompt_divisor": args.prompt_divisor, "output_divisor": args.output_divisor}
        calls = read_trace(args.trace, skip=args.skip, limit=args.requests, **divisors)
    else:
        calls = workload.poisson(args.requests, 1.0, args.prompt_tokens, args.output_tokens)
    budget = {"latency_budget_ms": args.budget_ms} if args.budget_ms else {}
    return [replace(call, fields=budget | dict(args.field)) for call in calls]


def _check_fit(calls: Sequence[Call], context: int | None) -> None:
    """Refuses requests that exceed the context, whose failures would be counted as missed budgets."""
    longest = max(call.prompt_length + call.output for call in calls)
    if context and longest > context and "truncate_prompt_tokens" not in calls[0].fields:
        raise TierserveError(
            f"The longest request has {longest} tokens, and the model's context holds {context}. Raise "
            "--prompt-divisor and --output-divisor, or with no trace lower --prompt-tokens and --output-tokens."
        )


def _label(args: argparse.Namespace, target: Target, tier: str | None) -> str:
    return " ".join(filter(None, [args.label, tier])) or target.model or target.url


def _warm_up(target: Target, call: Call) -> None:
    """One small request, which also finds a wrong model, tier or field before any time is spent."""
    [result] = uvloop.run(saturate(target, [replace(call, prompt=4, output=2)], 1))
    if result.status == "failed":
        raise TierserveError(f"A trial request to {target.url} failed. {result.error}")


def _measure(target: Target, calls: Sequence[Call], clients: int | None, title: str) -> list[Result]:
    problems: Counter[str] = Counter()
    with tqdm(total=len(calls), desc=title, unit="req", mininterval=0.5 if sys.stderr.isatty() else 10) as bar:

        def watch(result: Result) -> None:
            if result.status != "ok" or result.kept is False:
                problems["late" if result.status == "ok" else result.status] += 1
                bar.set_postfix(problems, refresh=False)
            bar.update()

        return uvloop.run(saturate(target, calls, clients, watch) if clients else replay(target, calls, watch))


def _warn(run: Run) -> None:
    if failures := [result for result in run.results if result.status == "failed"]:
        _say(f"{len(failures)} of {len(run.results)} requests failed. The first: {failures[0].error}")
    if (lag := run.summary.lag_p99 or 0) > _NOTABLE_LAG:
        _say(f"1% of the requests left {1000 * lag:.0f} ms late or more. Try --no-stream, or another machine.")


def _allow_many_sockets() -> None:
    """Each unanswered request holds a socket, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else hard), hard))


def _say(message: str) -> None:
    print(message, file=sys.stderr)
