"""Do a narrow proxy's best learning rate and initial scale suit a wide supernet, under µ-Elastic and under SP?

python -m benchmarks.transfer --data tokens --valid held --out transfer --plot docs/images/transfer.png
"""

from statistics import fmean

import numpy as np

from benchmarks.sweeps import arguments, sweep
from tierserve_train.plots import panels
from tierserve_train.progress import table

MODELS = {
    "Proxy": ("standalone-proxy-small", "mu_elastic"),  # at its width, SP is the same
    "Supernet, µ-Elastic": ("shell-small", "mu_elastic"),
    "Supernet, SP": ("shell-small", "sp"),
}
KEYS = ("optim.lr", "model.init_std")  # one varies while the other stays at the proxy's best
VALUES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)


def main() -> None:
    args = arguments(__doc__, steps=200, seeds=[0, 1], plot="transfer.png")
    with panels(args.plot, len(KEYS)) as axes:
        for panel, key in zip(axes, KEYS, strict=True):
            panel.set(xscale="log", xlabel=key, ylabel="mean validation loss (nats)")
            rows = []
            for label, (preset, parameterization) in MODELS.items():
                runs = sweep(args, preset, parameterization, {key: VALUES})
                by_seed = np.reshape([fmean(run.values() or [np.inf]) for run in runs], (len(VALUES), -1))
                losses = by_seed.mean(1)
                (line,) = panel.plot(VALUES, losses, marker=".", label=label)
                panel.fill_between(VALUES, by_seed.min(1), by_seed.max(1), alpha=0.15)
                panel.plot(VALUES[losses.argmin()], losses.min(), "*", markersize=12, color=line.get_color())
                rows.append((label, *(f"**{x:.3f}**" if x == losses.min() else f"{x:.3f}" for x in losses)))
            print(table((key, *map(str, VALUES)), rows), end="\n\n")


if __name__ == "__main__":
    main()
