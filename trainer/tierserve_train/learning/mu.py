"""µ-Elastic: how each tensor starts, and how its learning rate and weight decay follow from the base values.

The standard parameterization (SP) is the same table with the spec's multipliers all at 1.
"""

import zlib
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from tierserve.model.module import Supernet
from tierserve.model.spec import Spec
from tierserve_train.config import Optim


@dataclass(frozen=True)
class TensorRule:
    mean: float = 0.0
    std: float = 0.0
    q: float = 1.0  # divides the learning rate and multiplies the weight decay
    decays: bool = True

    def lr(self, optim: Optim) -> float:
        return optim.lr / self.q

    def weight_decay(self, optim: Optim) -> float:
        if not self.decays:
            return 0.0
        return optim.weight_decay * (self.q if optim.decoupled_wd else 1)


def rules(module: Supernet) -> dict[str, TensorRule]:
    shared_readout = module.readout_delta is not None
    return {name: _rule(name, p.ndim, module.spec, shared_readout) for name, p in module.named_parameters()}


def _rule(name: str, dimensions: int, spec: Spec, shared_readout: bool) -> TensorRule:
    sigma, m = spec.init_std, spec.width_multiplier
    parts = name.split(".")
    if parts[0] == "width_router":
        return TensorRule(std=sigma if parts[1] == "fc1_weight" else 0.0, decays=dimensions == 2)
    if dimensions == 1:
        return TensorRule(mean=1.0, decays=False)
    if name.endswith("_delta"):
        return TensorRule(q=m)
    if parts[0] == "blocks":
        group = parts[-1].removeprefix("weight_")
        q = m if group == "init" else m * spec.iota(spec.supported[int(group)])
        return TensorRule(std=sigma * sqrt((spec.ffn_expansion if parts[-2] == "w2" else 1) / q), q=q)
    if parts[0] == "embed" or spec.readout_scaling == "multiplier":
        return TensorRule(std=sigma)
    size = int(parts[1]) if parts[0] == "readouts" else spec.supported[-1]
    q = m if shared_readout else m * spec.iota(spec.units(size))
    return TensorRule(std=sigma / sqrt(q), q=q)


def initial_value(name: str, shape: torch.Size, rule: TensorRule, seed: int) -> Tensor:
    """Each tensor has its own random stream, so a start depends on neither the device nor the number of ranks."""
    if not rule.std:
        return torch.full(shape, rule.mean)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.nn.init.trunc_normal_(torch.empty(shape), a=-3, b=3, generator=generator).mul_(rule.std)
