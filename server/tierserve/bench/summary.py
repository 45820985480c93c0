"""The figures of a run, and the table that shows them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tierserve.bench.result import Result


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Times are in seconds, and shares run from 0 to 1. None stands for a figure with nothing to measure."""

    requests: int
    statuses: dict[str, int]
    duration: float  # from the first call to the last ending
    kept: float | None  # of the budgets
    on_time_rate: float  # answers a second that missed no budget
    token_rate: float  # written a second
    latency_p50: float | None  # these percentiles are over the answered calls
    latency_p99: float | None
    first_token_p50: float | None
    first_token_p99: float | None
    per_token_p50: float | None
    tier_shares: dict[str, float]  # of the tokens written
    cached_share: float  # of the prompt tokens
    prediction_error: float | None  # the median of |predicted - real| / real
    lag_p99: float | None  # if this is large, the load generator could not keep up


@dataclass(frozen=True)
class Run:
    """One point of a sweep. Runs with the same label form a series."""

    label: str
    load: float
    summary: Summary
    results: Sequence[Result] = ()
    unit: Literal["rate", "concurrency"] = "rate"


def summarize(results: Sequence[Result], tiers: Sequence[str] = ()) -> Summary:
    """`tiers` names the server's tiers, lowest first, so that `tier_shares` has them all and in order."""
    answers = [result for result in results if result.status == "ok"]
    kept_flags = [result.kept for result in results if result.kept is not None]
    duration = max(result.sent + result.latency for result in results) - min(result.sent for result in results)
    written = Counter(dict.fromkeys(tiers, 0))
    for answer in answers:
        written.update(answer.tier_tokens)
    errors = [abs(a.predicted_ms / 1000 / a.latency - 1) for a in answers if a.predicted_ms is not None]
    return Summary(
        requests=len(results),
        statuses=dict(Counter(result.status for result in results).items()),
        duration=duration,
        kept=sum(kept_flags) / len(kept_flags) if kept_flags else None,
        on_time_rate=_ratio(sum(answer.kept is not False for answer in answers), duration),
        token_rate=_ratio(sum(answer.tokens for answer in answers), duration),
        latency_p50=_percentile((answer.latency for answer in answers), 50),
        latency_p99=_percentile((answer.latency for answer in answers), 99),
        first_token_p50=_percentile((answer.first_token for answer in answers), 50),
        first_token_p99=_percentile((answer.first_token for answer in answers), 99),
        per_token_p50=_percentile((answer.per_token for answer in answers), 50),
        tier_shares={tier: _ratio(count, written.total()) for tier, count in written.items()},
        cached_share=_ratio(sum(a.cached_tokens for a in answers), sum(a.prompt_tokens for a in answers)),
        prediction_error=_percentile(errors, 50),
        lag_p99=_percentile((result.lag for result in results), 99),
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _percentile(values: Iterable[float | None], rank: float) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.percentile(known, rank)) if known else None


def _ms(*times: float | None) -> str:
    return " / ".join(f"{1000 * time:.{1 if time < 0.01 else 0}f}" for time in times if time is not None)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


_COLUMNS: dict[str, Callable[[Summary], object]] = {
    "sent": lambda s: s.requests,
    "rejected": lambda s: s.statuses.get("rejected", ""),
    "abandoned": lambda s: s.statuses.get("abandoned", ""),
    "failed": lambda s: s.statuses.get("failed", ""),
    "kept": lambda s: _percent(s.kept),
    "on time/s": lambda s: f"{s.on_time_rate:.2f}",
    "tokens/s": lambda s: f"{s.token_rate:.0f}",
    "latency ms p50/p99": lambda s: _ms(s.latency_p50, s.latency_p99),
    "TTFT ms p50/p99": lambda s: _ms(s.first_token_p50, s.first_token_p99),
    "TPOT ms": lambda s: _ms(s.per_token_p50),
    "forecast error": lambda s: _percent(s.prediction_error),
    "cached": lambda s: _percent(s.cached_share or None),
    "tokens by tier": lambda s: ", ".join(f"{tier} {part:.0%}" for tier, part in s.tier_shares.items() if part > 0.005),
}


def table(runs: Sequence[Run]) -> str:
    """A row for each run, in Markdown that also reads well in a terminal. Empty columns are left out."""
    columns = [
        ["series", *(run.label for run in runs)],
        ["requests/s" if runs[0].unit == "rate" else "clients", *(f"{run.load:.4g}" for run in runs)],
        *([title, *(str(cell(run.summary)) for run in runs)] for title, cell in _COLUMNS.items()),
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns if any(column[1:])]
    head, *rows = zip(*padded, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["-" * len(title) for title in head], *rows])
