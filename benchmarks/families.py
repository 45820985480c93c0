"""Trains every family at five matched sizes, and gives each tier's loss with its spread over the seeds.

python -m benchmarks.families --data tokens --valid held --out families --plot docs/images/families.png
"""

import argparse
from collections import defaultdict

import numpy as np

from benchmarks.sweeps import arguments, halved, sweep
from tierserve.model.config import parse_spec
from tierserve.model.spec import FIVE_TIER_NAMES, Family
from tierserve.model.tensor_shapes import tier_parameters
from tierserve_train.plots import panels
from tierserve_train.progress import table

PRESETS = [f"{family}-small" for family in ("shell", "stairformer", "matformer", "fully-elastic")]
PRESETS += [f"standalone-small-d{width}" for width in (96, 112, 128, 144, 160)]


def by_family(args: argparse.Namespace) -> dict[str, dict[int, list[float]]]:
    """The losses at each parameter count, by seed. The five standalone models count as the tiers of one family."""
    losses: dict[str, dict[int, list[float]]] = defaultdict(dict)
    for preset in PRESETS:
        spec, runs = parse_spec(halved(preset)), sweep(args, preset, "mu_elastic", {})
        for tier in spec.tiers:
            losses[spec.family][tier_parameters(spec, tier)] = [run.get(tier.name, np.nan) for run in runs]
    return losses


def with_spread(values: np.ndarray) -> str:
    """The mean, and the standard deviation over the seeds."""
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def main() -> None:
    args = arguments(__doc__, steps=400, seeds=[0, 1, 2], plot="families.png")
    rows, means = [], {}
    with panels(args.plot, 1) as (panel,):
        panel.set(xlabel="million parameters", ylabel="validation loss (nats)")
        for family, tiers in by_family(args).items():
            sizes = sorted(tiers)
            millions, losses = np.array(sizes) / 1e6, np.array([tiers[size] for size in sizes])
            panel.plot(millions, losses.mean(1), marker=".", label=family)
            panel.fill_between(millions, losses.min(1), losses.max(1), alpha=0.15)
            rows.append((family, *map(with_spread, losses)))
            means[family] = losses.mean(0)
    print(table(("family", *FIVE_TIER_NAMES), rows), end="\n\n")
    # A seed also orders the data, so two families are compared seed by seed.
    rows = [
        (family, ", ".join(f"{mean:.3f}" for mean in own), with_spread(own), with_spread(own - means[Family.SHELL]))
        for family, own in means.items()
    ]
    print(table(("family", "mean of the tiers, by seed", "over the seeds", "above shell"), rows))


if __name__ == "__main__":
    main()
