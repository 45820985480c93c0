"""Plots budgets kept, and the mix of tiers that kept them, against load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from tierserve.bench.summary import Run

_INK, _FAINT = "#1d2433", "#667085"
_LEAD = "#0b7a75"
_OTHERS = (("#4646b8", "s"), ("#d9822b", "^"), ("#667085", "D"), ("#c2366b", "v"))
_TIERS = ("#f2a541", "#e8705a", "#c64f8b", "#8a4fbf", "#4646b8")  # lowest first, as in the playground
_STYLE = {
    "font.size": 10.5,
    "text.color": _INK,
    "axes.titlesize": 12.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titlepad": 40,
    "axes.labelcolor": _FAINT,
    "axes.edgecolor": "#c8cdd8",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": "#e7eaf0",
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "ytick.left": False,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.4,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0,
    "figure.constrained_layout.w_pad": 0.16,
    "figure.constrained_layout.h_pad": 0.12,
    "text.parse_math": False,
}

Lines = Mapping[str, Sequence[tuple[float, float | None]]]  # each label's loads and values
_Looks = Mapping[str, tuple[str, str]]  # each label's colour and marker


@dataclass(frozen=True)
class Panel:
    """Some other share against load. Its lines look like those of the runs with the same labels."""

    title: str
    lines: Lines


def plot(runs: Sequence[Run], path: Path, caption: str = "", more: Panel | None = None) -> None:
    """Draws a line for each label, the first in bold. The suffix of `path` picks the format, such as .png or .svg."""
    series: dict[str, list[Run]] = {run.label: [] for run in runs}
    for run in sorted(runs, key=lambda run: run.load):
        series[run.label].append(run)
    mixed = max(series.values(), key=lambda line: len(_tiers_used(line)))
    others = cycle(_OTHERS)
    looks = {label: next(others) if index else (_LEAD, "o") for index, label in enumerate(series)}
    panels = 1 + bool(_tiers_used(mixed)) + bool(more)
    with rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=((6.5, 11.5, 14)[panels - 1], 4.7), layout="constrained")
        row = figure.subplots(1, panels, squeeze=False, gridspec_kw={"wspace": 0.03})[0]
        _draw_kept(row[0], series, looks, legend_columns=3 if more else len(series))
        if _tiers_used(mixed):
            _draw_mix(row[1], mixed)
        if more:
            _draw_lines(row[-1], more.lines, looks, legend_columns=2)
            row[-1].yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
            row[-1].set_title(more.title)
        for axes in figure.axes:
            axes.set_xlabel("Requests a second" if runs[0].unit == "rate" else "Concurrent clients")
            axes.grid(axis="y")
        if caption:
            figure.supxlabel(caption, x=0.005, ha="left", fontsize=9, color=_FAINT, wrap=True)
        figure.savefig(path, dpi=160)


def _tiers_used(runs: Sequence[Run]) -> set[str]:
    return {tier for run in runs for tier, share in run.summary.tier_shares.items() if share}


def _draw_kept(axes: Axes, series: dict[str, list[Run]], looks: _Looks, legend_columns: int) -> None:
    """Budgets kept, or throughput if no run had a budget."""
    budgeted = any(run.summary.kept is not None for line in series.values() for run in line)
    lines = {
        label: [(run.load, run.summary.kept if budgeted else run.summary.token_rate) for run in line]
        for label, line in series.items()
    }
    _draw_lines(axes, lines, looks, legend_columns)
    if budgeted:
        axes.axhline(0.95, color=_FAINT, linewidth=0.9, linestyle=(0, (4, 3)))
        axes.text(0.995, 0.94, "95%", transform=axes.get_yaxis_transform(), ha="right", va="top", color=_FAINT, size=9)
        _show_shares(axes)
    axes.set_title("Budgets kept" if budgeted else "Tokens a second")


def _draw_lines(axes: Axes, lines: Lines, looks: _Looks, legend_columns: int) -> None:
    for index, (label, line) in enumerate(lines.items()):
        colour, marker = looks.get(label, (_FAINT, "x"))
        axes.plot(
            *np.array(line, dtype=float).T,
            label=label,
            color=colour,
            marker=marker,
            markeredgecolor="white",
            markersize=6 if index else 10,
            linewidth=1.4 if index else 3.5,
            zorder=4 if index else 3,
            clip_on=False,
        )
    loads = [load for line in lines.values() for load, _ in line]
    if max(loads) >= 8 * min(loads) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.03), ncols=legend_columns, labelspacing=0.2)


def _draw_mix(axes: Axes, runs: Sequence[Run]) -> None:
    tiers = list({tier: None for run in runs for tier in run.summary.tier_shares})
    ramp = LinearSegmentedColormap.from_list("tiers", _TIERS)
    below = np.zeros(len(runs))
    for tier, colour in zip(tiers, ramp(np.linspace(0, 1, len(tiers))), strict=True):
        shares = np.array([run.summary.tier_shares.get(tier, 0.0) for run in runs])
        bars = axes.bar(range(len(runs)), shares, 0.8, below, label=tier, color=colour, edgecolor="white", lw=0.8)
        labels = [f"{share:.0%}" if share >= 0.07 else "" for share in shares]
        axes.bar_label(bars, labels, label_type="center", color=_INK if tier == tiers[0] else "white", size=8.5)
        below += shares
    axes.set_xticks(range(len(runs)), [f"{run.load:.3g}" if run.load < 100 else f"{run.load:.0f}" for run in runs])
    _show_shares(axes)
    axes.set_title(f"Tokens by tier: {runs[0].label}")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.03), ncols=len(tiers), handlelength=1, reverse=True)


def _show_shares(axes: Axes) -> None:
    axes.set_ylim(0, 1.005)
    axes.yaxis.set_major_locator(ticker.MultipleLocator(0.25))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
