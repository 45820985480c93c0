"""How well each tier predicts a text, and how far it is from the top tier."""

import logging
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tierserve.backends.base import Backends
from tierserve.comparison.runner import TierRunner
from tierserve.errors import ModelError
from tierserve.model.kv_layout import blocks_for
from tierserve.model.lineup import Lineup

log = logging.getLogger(__name__)

STEP_ROWS = 64  # enough to share the reading of the weights, and few enough that copies of the logits stay small


@dataclass(frozen=True)
class Quality:
    """Means over the text's tokens."""

    loss: float  # in nats
    kl_from_top: float  # KL(top ‖ tier), in nats
    same_top_token: float


def measure_quality(backends: Backends, lineup: Lineup, ids: list[int], start_id: int, window: int) -> list[Quality]:
    """By tier. Each window of the text is a new document, and only one window's distributions are held at a time."""
    # Rungs may be padded differently, so distributions are compared on the ids that all of them can write.
    shared = min(backend.setup.sampled_ids for backend in backends.rungs)
    sums = torch.zeros(len(lineup.tiers), 3, dtype=torch.float64)
    for first in range(0, len(ids), window):
        log.info("Scoring: %d of %d tokens done", first, len(ids))
        targets = ids[first : first + window]
        inputs = [start_id, *targets[:-1]]
        top: dict[int, Tensor] = {}  # by the start of a step; the top tier runs first
        for tier in reversed(lineup.tiers):
            runner = TierRunner(backends, lineup, tier, 1, blocks_for(window))
            for start in range(0, len(inputs), STEP_ROWS):
                logits = runner.logits(start, inputs[start : start + STEP_ROWS])
                loss = F.cross_entropy(
                    logits, torch.tensor(targets[start : start + STEP_ROWS], device=logits.device), reduction="sum"
                )
                if not loss.isfinite():
                    raise ModelError(
                        f"{tier.model} gives logits that are not finite at {tier.name}: check its weights."
                    )
                own = logits[:, :shared].log_softmax(-1)
                reference = top.setdefault(start, own)
                kl = F.kl_div(own, reference, reduction="sum", log_target=True)
                same = (own.argmax(-1) == reference.argmax(-1)).sum()
                sums[tier.index] += torch.stack([loss, kl, same]).cpu()
    return [Quality(*means) for means in (sums / len(ids)).tolist()]
