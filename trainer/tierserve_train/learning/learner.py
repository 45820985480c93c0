"""A supernet with its optimizer: one training step, and validation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tierserve.errors import TierserveError
from tierserve.model.module import Supernet
from tierserve.model.spec import Spec
from tierserve_train.config import Config
from tierserve_train.learning import mu
from tierserve_train.learning.losses import IGNORED, Head
from tierserve_train.learning.objective import TERMS, JointLoss
from tierserve_train.learning.soft_targets import oracle_beta
from tierserve_train.learning.world import World, local, local_rows, parallelise

Batch = tuple[Tensor, Tensor]  # inputs and targets, each [sequences, positions]
Teacher = Callable[[Tensor], Head]  # another model's head for some inputs


class Diverged(TierserveError):
    """The run cannot recover."""


@dataclass(frozen=True)
class InitialWeights:
    """Weights to start from. Each fills the top left corner of the tensor of its name, and the rest is random."""

    weights: Mapping[str, Tensor] = field(default_factory=dict)
    frozen: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the shapes of corners that never change
    derived: Mapping[str, Tensor] = field(default_factory=dict)  # computed from `weights`, and written before them


@dataclass(frozen=True)
class StepReport:
    """Means over the batch's targets, before the update. `loss` and `tier_loss` include the z term."""

    step: int
    lr_factor: float
    loss: float
    z_loss: float
    tier_loss: dict[str, float]
    distillation: dict[str, float]
    grad_norm: float
    skipped: bool


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


class Learner:
    def __init__(
        self,
        spec: Spec,
        config: Config,
        world: World,
        start: InitialWeights | None = None,
        most_sequences: int | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.teacher = teacher
        self.most_sequences = most_sequences  # that the device has room for at once
        self.spec, self.config, self.world, self.start = spec, config, world, start or InitialWeights()
        self.skips = 0  # updates skipped in a row
        with torch.device("meta"):  # so that a rank never allocates more than its shard
            self.module = Supernet(spec)
        self.rules = mu.rules(self.module)
        for name, shape in self.start.frozen.items():
            if (parameter := self.module.get_parameter(name)).shape == tuple(shape):
                parameter.requires_grad = False
        self.loss = JointLoss(self.module, config.objective)
        parallelise(self.loss, config.system, world)
        self.loss.to_empty(device=world.device)
        self.parameters = dict(self.module.named_parameters())
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self.masks = {name: self._mask(name) for name in self.trainable if name in self.start.frozen}
        self.optimizer = self._adamw()

    def initialise(self) -> None:
        for name, parameter in self.parameters.items():
            layers = [given[name] for given in (self.start.derived, self.start.weights) if name in given]
            if layers and layers[0].shape == parameter.shape:
                value = layers.pop(0).to(torch.float32, copy=True)
            else:
                value = mu.initial_value(name, parameter.shape, self.rules[name], self.config.seed)
            for layer in layers:
                value[_corner(layer.shape)] = layer
            local(parameter).copy_(local_rows(value, self.world))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that training changes or needs, sharing memory with it."""
        weights = {f"weights.{name}": parameter.detach() for name, parameter in self.parameters.items()}
        return weights | {
            f"{key}.{name}": value
            for name, parameter in self.trainable.items()
            for key, value in self.optimizer.state[parameter].items()
        }

    def step(self, step: int, batch: Batch, sizes: Sequence[int]) -> StepReport:
        """Trains the tiers `sizes` on this rank's share of a batch."""
        factor = self.config.schedule.factor(step)
        if not self._count(batch):  # there is nothing to learn, and AdamW would still move every weight
            return StepReport(step, factor, math.nan, math.nan, {}, {}, 0.0, skipped=True)
        terms = self.accumulate(batch, sizes)
        norm, skipped = self.update(step, factor)
        scored = [tier for tier in self.spec.tiers if tier.size in self.loss.scored(sizes)]
        weights = torch.tensor([self.loss.weights[tier.size] * (tier in scored) for tier in self.spec.tiers])
        cross_entropy, z_loss, _ = (weights @ terms / weights.sum()).tolist()
        tier_loss = {tier.name: float(terms[tier.index, :2].sum()) for tier in scored}
        distillation = {tier.name: value for tier in scored if (value := float(terms[tier.index, 2]))}
        return StepReport(step, factor, cross_entropy + z_loss, z_loss, tier_loss, distillation, norm, skipped)

    def accumulate(self, batch: Batch, sizes: Sequence[int]) -> Tensor:
        """Sets the gradients, and returns the loss terms as [tiers, TERMS].

        Both are means over the scored targets of all ranks, however unevenly those are spread.
        """
        self.optimizer.zero_grad()
        count = self._count(batch)
        # FSDP averages gradients over the ranks, and these are already shares of the whole batch.
        scale = self.world.size / (max(count, 1) * sum(self.loss.weights[size] for size in sizes))
        return self._sum_terms(batch, sizes, scale).cpu() / max(count, 1)

    @torch.no_grad()
    def update(self, step: int, factor: float) -> tuple[float, bool]:
        """Clips and applies the gradients. Returns their norm, and whether it made the step be skipped."""
        optim = self.config.optim
        gradients = {name: local(p.grad) for name, p in self.trainable.items() if p.grad is not None}
        masks = {name: mask for name, mask in self.masks.items() if name in gradients}
        for name, mask in masks.items():
            gradients[name].mul_(mask)
        squares = torch.nn.utils.get_total_norm(gradients.values()) ** 2
        norm = math.sqrt(self.world.total(squares) / self.world.replicas)
        if not math.isfinite(norm) or (step >= optim.skip_from and norm > optim.skip_above * optim.grad_clip):
            self.skips += 1
            if self.skips > optim.max_skips:
                raise Diverged(
                    f"Training diverged: the {self.skips} steps up to step {step} were all skipped, the last with a "
                    f"gradient norm of {norm:.3g}. Train again with a lower optim.lr."
                )
            return norm, True
        self.skips = 0
        if norm > optim.grad_clip:
            torch._foreach_mul_(list(gradients.values()), optim.grad_clip / (norm + 1e-6))
        for name, mask in masks.items():
            decay = factor * self.rules[name].lr(optim) * self.rules[name].weight_decay(optim)
            local(self.parameters[name]).mul_(1 - decay * mask)
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]
        self.optimizer.step()
        return norm, False

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The mean cross-entropy of every tier. Each rank must bring as many batches as the others."""
        sums, count = torch.zeros(len(self.spec.tiers), dtype=torch.float64), 0
        for batch in batches:
            sums += self._sum_terms(batch, self.spec.trained)[:, 0].cpu()
            count += self._count(batch)
        if not sums.isfinite().all():
            raise Diverged("Training diverged: the validation loss is not a number. Train again with a lower optim.lr.")
        return {tier.name: float(sums[tier.index]) / count for tier in self.spec.tiers if count}

    def _sum_terms(self, batch: Batch, sizes: Sequence[int], gradient_scale: float | None = None) -> Tensor:
        terms = torch.zeros(len(self.spec.tiers), len(TERMS), device=self.world.device)
        learning = gradient_scale is not None
        beta = self._beta(batch, sizes) if learning else 0.0
        for inputs, targets in self._micro_batches(batch):
            teacher = self.teacher(inputs) if self.teacher and learning else None
            for together in self.loss.passes(sizes):
                with self.world.autocast():
                    loss, sums = self.loss(inputs, targets, together, teacher, beta)
                if learning:
                    (loss * gradient_scale).backward()
                terms += sums
        return self.world.total(terms)

    @torch.no_grad()
    def _beta(self, batch: Batch, sizes: Sequence[int]) -> float:
        """The oracle teacher's beta. It is found on the whole batch, so micro-batches and ranks do not change it."""
        objective = self.config.objective
        if objective.distill != "oracle" or objective.oracle_beta is not None or len(sizes) == 1:
            return objective.oracle_beta or 0.0
        with self.world.autocast():
            logprobs = [self.loss.logprobs(*micro_batch, sizes) for micro_batch in self._micro_batches(batch)]
        return oracle_beta(torch.cat(logprobs), self.world.total)

    def _micro_batches(self, batch: Batch) -> Iterator[Batch]:
        inputs, targets = (part.to(self.world.device).split(self.micro_batch(*part.shape)) for part in batch)
        return zip(inputs, targets, strict=True)

    def micro_batch(self, sequences: int, length: int) -> int:
        """How many sequences go through the model at once. By default, about 16,000 tokens on a GPU, if they fit."""
        tokens = 2**14 if self.world.device.type == "cuda" else 2**11
        usual = min(max(1, tokens // length), self.most_sequences or sequences)
        return min(sequences, self.config.system.micro_batch or usual)

    def _count(self, batch: Batch) -> int:
        return int(self.world.total((batch[1] != IGNORED).sum()))

    def _mask(self, name: str) -> Tensor:
        mask = torch.ones(self.parameters[name].shape, dtype=torch.bool)
        mask[_corner(self.start.frozen[name])] = False
        return local_rows(mask, self.world).to(self.world.device)

    def _adamw(self) -> torch.optim.AdamW:
        optim = self.config.optim
        groups = defaultdict(list)
        for name, parameter in self.trainable.items():
            # AdamW would decay a frozen corner too, so `update` decays such tensors itself.
            decay = 0.0 if name in self.masks else self.rules[name].weight_decay(optim)
            groups[self.rules[name].lr(optim), decay].append(parameter)
        optimizer = torch.optim.AdamW(
            [{"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()],
            betas=optim.betas,
            eps=optim.eps,
            fused=True,
        )
        # Made now, not at a tensor's first update, so that every checkpoint has the same entries.
        for parameter in self.trainable.values():
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=self.world.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return optimizer
