"""Tabulates and draws a sweep over the families: each tier's loss, averaged over the sweep's seeds.

python -m benchmarks.families SWEEP_FOLDER --plot docs/images/families.png
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from tierserve.model.config import parse_spec
from tierserve.model.layout import tier_parameters
from tierserve.model.spec import FIVE_TIER_NAMES
from tierserve_train.files import read_record
from tierserve_train.plots import panels
from tierserve_train.presets import PRESETS
from tierserve_train.progress import table


def by_family(sweep: Path) -> dict[str, dict[int, list[float]]]:
    """The losses at each parameter count. The five standalone models count as the tiers of one family."""
    losses: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in read_record(sweep / "sweep.json")["results"]:
        spec = parse_spec(PRESETS[result["recipe"]]["model"])
        for tier in spec.tiers:
            losses[spec.family][tier_parameters(spec, tier)].append(result["losses"][tier.name])
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("families.png"))
    args = parser.parse_args()
    rows = []
    with panels(args.plot, 1) as (panel,):
        panel.set(xlabel="million parameters", ylabel="validation loss (nats)")
        for family, tiers in by_family(args.sweep).items():
            sizes = sorted(tiers)
            losses = np.array([tiers[size] for size in sizes])
            panel.plot(np.array(sizes) / 1e6, losses.mean(1), marker=".", label=family)
            figures = (*losses.mean(1), losses.mean(), np.ptp(losses, axis=1).max())
            rows.append((family, *(f"{figure:.3f}" for figure in figures)))
    print(table(("family", *FIVE_TIER_NAMES, "mean", "widest gap between seeds"), rows))


if __name__ == "__main__":
    main()
