"""Scores every tier of a model on a corpus, and the ensembles of its tiers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tierserve.model.model import Model
from tierserve_train.data.batches import Batches
from tierserve_train.data.corpus import Corpus
from tierserve_train.learning.frozen import FrozenModel
from tierserve_train.learning.learner import Batch
from tierserve_train.learning.losses import IGNORED, Head, target_logprobs
from tierserve_train.learning.world import World
from tierserve_train.progress import progress_bar, table

TOKENS_AT_ONCE = 2**12
ORDINARY_WINDOW = 2048  # an ordinary model's whole context may be a hundred times as long


@dataclass(frozen=True)
class Score:
    loss: float  # nats a token
    perplexity: float
    bits_per_byte: float


@dataclass(frozen=True)
class Scores:
    tokens: int
    tiers: dict[str, Score]
    ensembles: dict[str, Score]

    def __str__(self) -> str:
        rows = [
            (name, score.loss, f"{score.perplexity:.2f}", score.bits_per_byte)
            for name, score in (*self.tiers.items(), *self.ensembles.items())
        ]
        return table(("", "loss", "perplexity", "bits per byte"), rows)


def score(model: Model, corpus: Corpus, world: World, seq_len: int | None = None, tokens: int | None = None) -> Scores:
    spec = model.spec
    seq_len = seq_len or (min(spec.seq_len, ORDINARY_WINDOW) if spec.type == "llama" else spec.seq_len)
    batches = Batches(corpus, seq_len, max(1, TOKENS_AT_ONCE // seq_len)).in_order(tokens)
    logprobs, confidences = predictions(FrozenModel(model, world.device, world.dtype), batches, world)

    def summary(values: Tensor) -> Score:
        loss = -values.double().mean()
        return Score(float(loss), float(loss.exp()), float(loss / math.log(2) / corpus.bytes_per_token))

    mixed = ensembles(logprobs, confidences) if len(model.spec.tiers) > 1 else {}
    tiers = {tier.name: summary(logprobs[:, tier.index]) for tier in model.spec.tiers}
    return Scores(len(logprobs), tiers, {name: summary(values) for name, values in mixed.items()})


def predictions(model: FrozenModel, batches: Iterable[Batch], world: World) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and of the likeliest token in its place, both as [targets, tiers]."""
    results = []
    with progress_bar("scoring", " tokens") as bar:
        for batch in batches:
            inputs, targets = (part.to(world.device) for part in batch)
            counted = targets != IGNORED
            tiers = [
                target_logprobs(Head(features[counted.flatten()], matrix), targets[counted])
                for features, matrix in model.heads(inputs, model.spec.tiers)
            ]
            results.append(torch.stack(tiers, dim=1).cpu())
            bar.update(len(results[-1]))
    logprobs, confidences = torch.cat(results).unbind(-1)
    return logprobs, confidences


def ensembles(logprobs: Tensor, confidences: Tensor) -> dict[str, Tensor]:
    """Each mixture's log-probability of each target. The oracle sees the target: it is a bound, not a predictor."""
    return {
        "uniform": logprobs.logsumexp(1) - math.log(logprobs.shape[1]),
        "optmix": (logprobs + _fitted_log_weights(logprobs)).logsumexp(1),
        "conf": (logprobs + confidences.log_softmax(1)).logsumexp(1),
        "confpick": logprobs.gather(1, confidences.argmax(1, keepdim=True))[:, 0],
        "oracle": logprobs.amax(1),
    }


def _fitted_log_weights(logprobs: Tensor, rounds: int = 500) -> Tensor:
    """The fixed mixture that suits these targets best, by expectation maximisation."""
    shares = logprobs.softmax(1)
    weights = torch.full_like(shares[0], 1 / shares.shape[1])
    for _ in range(rounds):
        weights = weights * (shares.T @ (1 / (shares @ weights).clamp(min=1e-30)))
        weights /= weights.sum()
    return weights.log()
