"""From a model's name to a loaded engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tierserve.engine.config import EngineConfig
from tierserve.engine.link import Description

if TYPE_CHECKING:
    from tierserve.engine.engine import Engine


@dataclass(frozen=True)
class Launch:
    """Plain data, which can be sent to the process that is to call it."""

    source: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    config: EngineConfig = field(default_factory=EngineConfig)

    def __call__(self) -> tuple["Engine", Description]:
        # These bring in torch, which the HTTP process must do without.
        from tierserve.backends.batch import PAGE_TOKENS
        from tierserve.engine.engine import Engine
        from tierserve.model.layout import tier_parameters
        from tierserve.model.source import open_model

        model = open_model(self.source, revision=self.revision, tokenizer=self.tokenizer)
        engine = Engine(model, self.config)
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
            threads=setup.threads,
        )
