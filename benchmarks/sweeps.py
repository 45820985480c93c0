"""What the studies of training share: short sweeps of the small presets, at half their width."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tierserve_train import cli
from tierserve_train.files import read_record
from tierserve_train.presets import PRESETS

BEST = {"optim.lr": 0.01, "model.init_std": 0.01}  # on the proxy
SETTINGS = {"data.batch_size": 8, "data.seq_len": 64, "data.valid_tokens": 2**14, "system.tensorboard": "false"}


def arguments(description: str, steps: int, seeds: list[int], plot: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for flag in ("--data", "--valid", "--out"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--plot", type=Path, default=Path(plot))
    return parser.parse_args()


def halved(preset: str) -> dict[str, Any]:
    """The preset's model. As at the paper's first scale, the tiers are four to eight times as wide as the proxy."""
    model = PRESETS[preset]["model"]
    return model | {key: model[key] // 2 for key in ("base_width", "head_dim", "ffn_hidden")} | {"proxy_width": 16}


def sweep(
    args: argparse.Namespace, preset: str, parameterization: str, axes: Mapping[str, Sequence[float]]
) -> list[dict[str, float]]:
    """Each run's loss by tier, with the seed varying fastest. A run that diverged has none."""
    out, model = args.out / parameterization, halved(preset)
    settings = SETTINGS | {"model.parameterization": parameterization}
    settings |= {f"model.{key}": value for key, value in model.items() if value != PRESETS[preset]["model"].get(key)}
    grid = {key: [value] for key, value in BEST.items()} | dict(axes) | {"seed": args.seeds}
    flags = [f"--data={args.data}", f"--valid={args.valid}", f"--out={out}", f"--steps={args.steps}"]
    flags += [f"--set={key}={value}" for key, value in settings.items()]
    flags += [f"--grid={key}={','.join(map(str, values))}" for key, values in grid.items()]
    with redirect_stdout(sys.stderr):
        cli.main(["sweep", f"--preset={preset}", *flags])
    return [result["losses"] for result in read_record(out / "sweep.json")["results"]]
