"""Shows a run as it goes: a progress bar, JSON Lines, and TensorBoard where it is installed."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tierserve_train import files
from tierserve_train.config import Config
from tierserve_train.learning.learner import StepReport
from tierserve_train.progress import progress_bar

METRICS_FILE = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """A last line with no end was cut by a crash, and is left out."""
    text = (run / METRICS_FILE).read_text(encoding="utf-8") if (run / METRICS_FILE).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Monitor(ExitStack):
    def __init__(
        self, run: Path, config: Config, done: int, step_tokens: int, peak_flops: float, *, show_bar: bool
    ) -> None:
        """Forgets what was logged after step `done`, as it is about to happen again."""
        super().__init__()
        kept = [json.dumps(record) + "\n" for record in read_metrics(run) if record["step"] <= done]
        files.write_text(run / METRICS_FILE, "".join(kept))
        self._log = self.enter_context((run / METRICS_FILE).open("a", encoding="utf-8", buffering=1))
        self._bar = self.enter_context(progress_bar("training", "step", config.schedule.steps, done, shown=show_bar))
        self._board: Any = None
        if config.system.tensorboard and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = self.enter_context(SummaryWriter(str(run / "tensorboard"), purge_step=done + 1))
        self._peak_flops = peak_flops  # of all ranks
        self._step_tokens, self._done, self._clock, self._validation = step_tokens, done, time.perf_counter(), ""

    def trained(self, report: StepReport, token_flops: float) -> None:
        now = time.perf_counter()
        speed = self._step_tokens / (now - self._clock)
        mfu = speed * token_flops / self._peak_flops
        pace = {"tokens": report.step * self._step_tokens, "tokens_per_second": round(speed), "mfu": mfu}
        self._write(asdict(report) | pace)
        status = f"{speed:,.0f} tokens/s, MFU {mfu:.0%}, loss {report.loss:.3f}{self._validation}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(report.step - self._done)
        self._done, self._clock = report.step, now

    def validated(self, step: int, losses: Mapping[str, float]) -> None:
        self._write({"step": step, "tokens": step * self._step_tokens, "valid_loss": dict(losses)})
        self._validation = ", valid " + " ".join(f"{loss:.3f}" for loss in losses.values())
        self._clock = time.perf_counter()

    def _write(self, record: dict[str, Any]) -> None:
        self._log.write(json.dumps(_finite(record)) + "\n")
        if self._board:
            for tag, value in _scalars(record):
                self._board.add_scalar(tag, value, record["step"])


def _finite(value: Any) -> Any:
    """Turns NaN and infinities, which JSON lacks, into null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return value if math.isfinite(value) else None


def _scalars(record: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from ((f"{key}/{tier}", number) for tier, number in value.items())
        elif key != "step":
            yield f"train/{key}", value
