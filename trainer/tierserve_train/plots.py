"""Pictures of runs and sweeps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tierserve.errors import TierserveError

Record = Mapping[str, Any]


@contextmanager
def panels(path: Path, columns: int, rows: int = 1, **options: Any) -> Iterator[list[Any]]:
    """Gives a grid of axes, row by row, and saves the figure."""
    if not find_spec("matplotlib"):
        raise TierserveError("Plots need matplotlib: install tierserve[train].")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * columns, 3.6 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    yield axes
    for each in axes:
        each.grid(alpha=0.3)
        if each.get_legend_handles_labels()[0]:
            each.legend(fontsize="small")
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise TierserveError(f"Cannot draw {path}: {error}.") from error


def plot_curves(runs: Mapping[str, Sequence[Record]], path: Path) -> None:
    """Each tier's training and validation loss, from the records of each named run."""
    with panels(path, 2) as axes:
        for panel, key, title in zip(axes, ("tier_loss", "valid_loss"), ("Training", "Validation"), strict=True):
            panel.set(title=title, xlabel="million tokens", ylabel="loss (nats)")
            shown: list[float] = []
            for name, records in runs.items():
                for tier, points in _by_tier(records, key).items():
                    # Means over a hundred stretches: single steps are too noisy to tell the tiers apart.
                    x, y = np.array([part.mean(0) for part in np.array_split(points, min(100, len(points)))]).T
                    label = f"{name} {tier}" if len(runs) > 1 else tier
                    panel.plot(x / 1e6, y, label=label, marker="." if len(x) < 30 else None)
                    shown += list(y[len(y) // 10 :])
            if shown:  # the first fall would flatten all the rest
                panel.set_ylim(min(shown) - 0.05, max(shown) + 0.05)


def _by_tier(records: Sequence[Record], key: str) -> dict[str, list[tuple[float, float]]]:
    curves: dict[str, list[tuple[float, float]]] = {}
    for record in records:
        for tier, loss in record.get(key, {}).items():
            if loss is not None:
                curves.setdefault(tier, []).append((record["tokens"], loss))
    return curves
