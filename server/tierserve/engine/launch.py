"""From the models' names to a loaded engine."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from tierserve.engine.config import EngineConfig
from tierserve.engine.protocol import Description, Relaunch
from tierserve.errors import KernelFault
from tierserve.model.model import LazyWeights

if TYPE_CHECKING:
    from torch import Tensor

    from tierserve.engine.engine import Engine
    from tierserve.model.ladder import Ladder, Rung

log = logging.getLogger("tierserve.engine")

PROGRESS_INTERVAL = 3.0


@dataclass(frozen=True)
class Launch:
    """Plain data, which can be sent to the process that is to call it."""

    sources: Sequence[str] = ()  # each is MODEL[:DTYPE]
    revision: str | None = None
    tokenizer: str | None = None
    config: EngineConfig = field(default_factory=EngineConfig)

    def __call__(self) -> tuple[Engine, Description]:
        # The HTTP process imports this module too, and must do without torch and the hub's client.
        from tierserve.model.rungs import open_ladder

        ladder = open_ladder(self.sources, self.config.dtype, self.revision, self.tokenizer)
        ladder = ladder.rounded(self.config.rope_rounding)
        from tierserve.engine.engine import Engine  # only now, so that a typo fails before torch loads

        try:
            engine = Engine(_with_progress(ladder), self.config)
        except KernelFault as fault:
            log.error("Starting again on the torch back end, which is many times slower.")
            raise Relaunch(str(fault), self._on_torch()) from None
        backend = engine.backends.rungs[-1]
        return engine, Description(
            name=ladder.top.name,
            revision=ladder.top.revision,
            lineup=engine.lineup,
            vocabulary=ladder.top.vocabulary,
            kv_tokens=engine.kv_tokens,
            backend=backend.name,
            dtype=ladder.rungs[-1].dtype,
            device=str(backend.setup.device),
            instruction_set=getattr(backend, "instruction_set", None),
            threads=backend.setup.threads,
        )

    def in_this_process(self) -> tuple[Engine, Description]:
        """For a caller that cannot start a new process. Falling back to torch fails if a kernel broke the device."""
        try:
            return self()
        except Relaunch as relaunch:
            message = str(relaunch)
        from tierserve.backends.triton.startup import release_memory

        try:
            release_memory()
            return self._on_torch()()
        except RuntimeError as error:
            raise KernelFault(f"{message} That takes a new process, as this one can no longer use the GPU.") from error

    def _on_torch(self) -> Launch:
        return replace(self, config=replace(self.config, backend="torch"))


def _with_progress(ladder: Ladder) -> Ladder:
    """Logs every few seconds how far a load has come, so a quick one says nothing."""
    unread = {(index, name) for index, rung in enumerate(ladder.rungs) for name in rung.model.weights}
    total, due = len(unread), time.monotonic() + PROGRESS_INTERVAL

    def read(index: int, name: str) -> Tensor:
        nonlocal due
        if (index, name) in unread and time.monotonic() > due:
            due = time.monotonic() + PROGRESS_INTERVAL
            log.info("Loading: read %d of %d tensors", total - len(unread), total)
        unread.discard((index, name))
        return ladder.rungs[index].model.weights[name]

    def watched(index: int, rung: Rung) -> Rung:
        weights = LazyWeights({name: partial(read, index, name) for name in rung.model.weights})
        return replace(rung, model=replace(rung.model, weights=weights))

    return replace(ladder, rungs=tuple(watched(index, rung) for index, rung in enumerate(ladder.rungs)))
