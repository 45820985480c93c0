"""The choices that an engine is started with."""

from dataclasses import dataclass, field
from typing import Literal

from tierserve.scheduling.drafting import Speculate
from tierserve.scheduling.policy import Policy


@dataclass(frozen=True)
class EngineConfig:
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    backend: Literal["auto", "native", "triton", "torch"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "int8", "int4"] = "auto"
    threads: int | None = None  # by default, what the CPU quota and the affinity mask allow
    kv_cache_mb: float | None = None  # by default, sized from the model and the free memory
    max_running: int = 256
    max_queue: int = 1024
    speculate: Speculate = "auto"
    prefix_cache: bool = True
    calibrate: bool = True  # without it, start-up is quicker and the first forecasts are rough
    rope_rounding: Literal["auto", "none", "bfloat16"] = "auto"  # auto is each model's own setting
    policy: Policy = field(default_factory=Policy)
