"""A kernel launch as a value, so that it can be compiled ahead, run, captured or inspected."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import triton


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, the compile-time ones included
    warps: int = 4
    stages: int = 1

    def __call__(self) -> None:
        self.kernel[self.grid](**self._keywords())

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        return self.arguments | {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "launch_pdl": self.arguments.get("DEPENDENT", False),
            "enable_fp_fusion": True,  # the default until Triton 3.10
        }


def compile_ahead(launches: Iterable[Launch], threads: int) -> None:
    """Compiles each variant once, in parallel. Triton keeps them on disk, so the next start is quick.

    A variant that fails to compile raises when it is launched.
    """
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for launch in launches:
            launch.compile()
