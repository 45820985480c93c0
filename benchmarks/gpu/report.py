"""The figures as Markdown, beside their targets."""

from collections.abc import Callable
from contextlib import suppress
from math import nan
from typing import Any

from benchmarks.figures import Figure, table

Figures = dict[str, Any]
TARGETS: dict[str, tuple[float, str, Callable[[Figures], float]]] = {
    "One stream at max, tokens/s": (600, "speed", lambda part: part["one_stream_max"]),
    "256 mixed streams, tokens/s": (25_000, "speed", lambda part: part["streams_mixed"]),
    "Prefill at max, tokens/s": (150_000, "speed", lambda part: part["prefill_max"]),
    "One stream against torch": (5, "speed", lambda part: part["one_stream_max"] / part["one_stream_max_torch"]),
    "Mixed against full width": (1.15, "speed", lambda part: part["streams_mixed"] / part["streams_max"]),
    "Rate of kept budgets against pinned max": (2, "budgets", lambda part: part["routed"] / part["pinned_max"]),
    "The 8B shape in bfloat16, share of bandwidth": (0.75, "ladder", lambda part: part["bandwidth_share_max"]),
    "The 8B shape in int4, share of bandwidth": (0.6, "int4", lambda part: part["bandwidth_share_max"]),
}


def markdown(report: dict[str, Any]) -> str:
    lines = [f"# tierserve on a GPU: {report['model']}", ""]
    if report["rehearsal"]:
        lines += ["**This is a rehearsal in Triton's interpreter. Its figures mean nothing.**", ""]
    lines += ["The targets are for one H100, at the engine.", "", table(_figure(name, report) for name in TARGETS)]
    for part, outcome in report["parts"].items():
        lines += ["", f"## {part}: {'done' if outcome['passed'] else 'FAILED'} after {outcome['seconds']:.0f} s", ""]
        lines += [f"- {name}: {_text(value)}" for name, value in outcome["figures"].items()]
        if not outcome["passed"]:
            lines += ["", "````", outcome["log"], "````"]
    return "\n".join(lines) + "\n"


def _figure(name: str, report: dict[str, Any]) -> Figure:
    (target, part, read), value = TARGETS[name], nan
    with suppress(KeyError, ZeroDivisionError):
        value = read(report["parts"][part]["figures"])
    return Figure(name, value, at_least=target)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return str(value)
