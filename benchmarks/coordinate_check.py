"""The coordinate check: do activations, and their changes in training, keep their size as a supernet widens?

python -m benchmarks.coordinate_check --plot docs/images/coordinate-check.png
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tierserve.model.config import parse_spec
from tierserve_train.config import Config, Optim, Schedule
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.world import World
from tierserve_train.plots import panels
from tierserve_train.progress import table

SIZES = (4, 5, 6, 7, 8)
PARAMETERIZATIONS = {"mu_elastic": "µ-Elastic", "sp": "SP"}
MATRICES = {"qkv": "attn.qkv", "ffn": "mlp.w1"}  # of the last block

Sizes = dict[str, Tensor]  # for each quantity, its root mean square as [widths, shells]


def coordinate_check(parameterization: str, widths: Sequence[int], steps: int = 3, layers: int = 2) -> Sizes:
    rows = [_measure(parameterization, width, min(widths), steps, layers) for width in widths]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def spreads(sizes: Tensor) -> tuple[float, float]:
    """The largest size over the smallest: across the widths, and across the shells."""
    by_width, by_shell = sizes.log().mean(1), sizes.log().mean(0)
    return float((by_width.max() - by_width.min()).exp()), float((by_shell.max() - by_shell.min()).exp())


def _measure(parameterization: str, width: int, narrowest: int, steps: int, layers: int) -> dict[str, Tensor]:
    shape = {"base_width": width, "ffn_hidden": width, "head_dim": narrowest, "proxy_width": narrowest}
    rest = {"vocab_size": 256, "seq_len": 32, "n_layers": layers, "supported": SIZES, "init_std": 0.05}
    spec = parse_spec(shape | rest | {"parameterization": parameterization})
    config = Config(optim=Optim(lr=0.0005), schedule=Schedule(steps, 0, steps))
    learner = Learner(spec, config, World(torch.device("cpu")))
    learner.initialise()
    # A skewed distribution, as text has, gives every step a signal to learn.
    odds = (1 / torch.arange(1, 257)).expand(8 * (steps + 1), -1)
    probe, *batches = torch.multinomial(odds, 33, True, generator=torch.Generator().manual_seed(0)).split(8)
    before = _activations(learner, probe)
    for step, ids in enumerate(batches, 1):
        learner.step(step, (ids[:, :-1], ids[:, 1:]), SIZES)
    after = _activations(learner, probe)
    changes = {f"{name} change": [b - a for a, b in zip(before[name], after[name], strict=True)] for name in before}
    return {name: torch.stack([x.square().mean().sqrt() for x in parts]) for name, parts in (before | changes).items()}


@torch.no_grad()
def _activations(learner: Learner, ids: Tensor) -> dict[str, list[Tensor]]:
    """Each quantity, cut into the core and the shells. The logits are those of the five tiers."""
    module, outputs = learner.module, {}
    hooks = [
        module.blocks[-1]
        .get_submodule(path)
        .register_forward_hook(lambda *call, name=name: outputs.update({name: call[2]}))
        for name, path in MATRICES.items()
    ]
    outputs["residual"] = hidden = module.trunk(ids, SIZES[-1])
    for hook in hooks:
        hook.remove()
    shells = {
        name: list(x.tensor_split([x.shape[-1] * s // SIZES[-1] for s in SIZES[:-1]], -1))
        for name, x in outputs.items()
    }
    return shells | {"logits": [module.logits(hidden, size) for size in SIZES]}


def _plot(results: dict[str, Sizes], widths: Sequence[int], path: Path) -> None:
    shown = ("qkv", "qkv change", "logits change")
    with panels(path, len(shown), len(results), sharey="col") as axes:
        for panel, (label, name) in zip(axes, ((label, name) for label in results for name in shown), strict=True):
            for shell, sizes in enumerate(results[label][name].T):
                panel.loglog(widths, sizes, marker=".", label=f"shell {shell}" if shell else "core")
            panel.set(title=f"{label}: {name}", xlabel="base width", ylabel="root mean square")
            panel.set_xticks(widths, map(str, widths))
            panel.set_xticks([], minor=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    results = {label: coordinate_check(name, args.widths) for name, label in PARAMETERIZATIONS.items()}
    header = [f"{label}, {across}" for label in results for across in ("widths", "shells")]
    rows = [
        (name, *(f"{spread:.2f}" for sizes in results.values() for spread in spreads(sizes[name])))
        for name in results["SP"]
    ]
    print(table(("largest / smallest", *header), rows))
    if args.plot:
        _plot(results, args.widths, args.plot)


if __name__ == "__main__":
    main()
