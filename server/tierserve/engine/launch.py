"""From a model's name to a loaded engine."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from tierserve.engine.config import EngineConfig
from tierserve.engine.protocol import Description
from tierserve.model.layout import tier_parameters
from tierserve.model.model import LazyWeights

if TYPE_CHECKING:
    from torch import Tensor

    from tierserve.engine.engine import Engine

log = logging.getLogger("tierserve.engine")

PROGRESS_INTERVAL = 3.0


@dataclass(frozen=True)
class Launch:
    """Plain data, which can be sent to the process that is to call it."""

    source: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    config: EngineConfig = field(default_factory=EngineConfig)

    def __call__(self) -> tuple[Engine, Description]:
        # The HTTP process imports this module too, and must do without torch and the hub's client.
        from tierserve.model.source import open_model

        model = open_model(self.source, revision=self.revision, tokenizer=self.tokenizer)  # a typo fails before torch
        from tierserve.engine.engine import Engine
        from tierserve.model.kv_layout import PAGE_TOKENS

        engine = Engine(replace(model, weights=_with_progress(model.weights)), self.config)
        spec, setup = model.spec, engine.backend.setup
        return engine, Description(
            name=model.name,
            revision=model.revision,
            spec=spec,
            vocabulary=model.vocabulary,
            parameters=tuple(tier_parameters(spec, tier) for tier in spec.tiers),
            kv_tokens=tuple(setup.pages // tier.kv_heads * PAGE_TOKENS for tier in spec.tiers),
            backend=engine.backend.name,
            dtype=setup.dtype,
            device=str(setup.device),
            instruction_set=getattr(engine.backend, "instruction_set", None),
            threads=setup.threads,
        )


def _with_progress(weights: Mapping[str, Tensor]) -> LazyWeights:
    """Logs every few seconds how far a load has come, so a quick one says nothing."""
    unread, due = set(weights), time.monotonic() + PROGRESS_INTERVAL

    def read(name: str) -> Tensor:
        nonlocal due
        if name in unread and time.monotonic() > due:
            due = time.monotonic() + PROGRESS_INTERVAL
            log.info("Loading: read %d of %d tensors", len(weights) - len(unread), len(weights))
        unread.discard(name)
        return weights[name]

    return LazyWeights({name: partial(read, name) for name in weights})
