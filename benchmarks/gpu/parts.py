"""The parts of the GPU benchmark: `python -m benchmarks.gpu.parts PART FILE MODEL [rehearse]` runs one.

A part yields its figures one by one, and each goes to the file at once.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import torch

from benchmarks.costs import Run, step_bytes
from benchmarks.gpu import speed
from benchmarks.gpu.processes import ROOT
from benchmarks.gpu.sizes import REAL, REHEARSAL, Sizes
from tierserve.backends.torch_backend import TorchBackend
from tierserve.backends.triton.check_batches import covering_batches
from tierserve.backends.triton.startup import release_memory, row_errors
from tierserve.engine.config import EngineConfig
from tierserve.engine.engine import Engine
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.model.architectures import hub_spec
from tierserve.model.describe import describe
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.lineup import DType
from tierserve.model.source import open_model
from tierserve.model.synthetic import random_model

Figures = Iterator[tuple[str, object]]

KV_CACHE_SHARE = 0.5  # of the card, where the torch back end has to fit beside the engine
FIRST_CONCURRENCY = 25  # requests per mean budget, where the search for the highest rate starts


class WallClockEngine(Engine):
    """Has the clock that `drive` reads and waits on."""

    @property
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Parts:
    def __init__(self, source: str, sizes: Sizes) -> None:
        self._source, self._sizes, self._on_gpu = source, sizes, sizes.device == "cuda"
        # Drafts of random weights would say nothing of a real model's.
        self._config = EngineConfig(sizes.device, "triton", speculate="off", calibrate=self._on_gpu)

    def machine(self) -> Figures:
        yield "gpu", torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
        yield "host", f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
        yield "versions", f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
        yield "triton", metadata.version("triton")
        if shutil.which("git"):
            described = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
            yield "commit", described.stdout.strip()
        if torch.cuda.is_available():
            from tierserve.backends.triton.tiles import Target

            yield "limits", str(Target.of(torch.device("cuda")))
            yield "free_and_total_gb", [round(size / 1e9, 1) for size in torch.cuda.mem_get_info()]
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            yield "driver", subprocess.run(query, capture_output=True, text=True).stdout.strip()
        yield "read_gb_per_second", speed.bandwidth(self._sizes) / 1e9

    def startup(self) -> Figures:
        """With no compiled kernel on disk. The errors are those of the worst row."""
        started, (engine, ladder) = time.monotonic(), self._supernet()
        yield "seconds", time.monotonic() - started
        backend, network = engine.backends.rungs[0], describe(ladder.top)
        setup = replace(backend.setup, pages=min(backend.setup.pages, 2048))
        batches = covering_batches(network.spec, setup, [1, 16, 256] if self._on_gpu else [1])
        twins = (TorchBackend(network, replace(setup, dtype=dtype)) for dtype in ("bfloat16", "float32"))
        ours, theirs, exact = (
            torch.cat([each.forward(batch, None).to("cpu", copy=True) for batch in batches])
            for each in chain([backend], twins)
        )
        yield "triton_to_torch", float(row_errors(ours, theirs).max())
        yield "triton_to_float32", float(row_errors(ours, exact).max())
        yield "torch_to_float32", float(row_errors(theirs, exact).max())

    def speed(self) -> Figures:
        (engine, ladder), sizes = self._supernet(), self._sizes
        top = len(engine.lineup.tiers) - 1
        mixed = [index % (top + 1) for index in range(sizes.streams)]
        yield from self._rates(engine)
        yield "streams_mixed", speed.output_rate(engine, mixed, sizes)
        yield "streams_mixed_top_p", speed.output_rate(engine, mixed, sizes, speed.NUCLEUS)
        slow = Engine(ladder, replace(self._config, backend="torch", kv_cache_mb=512, calibrate=False))
        # The first run is not timed: PyTorch plans its attention anew for each length of context.
        times = [speed.seconds(slow, [top], sizes.tokens, sizes.tokens) for _ in range(2)]
        yield "one_stream_max_torch", sizes.tokens / times[-1]

    def tests(self) -> Figures:
        """Their time goes into compiling kernels, so they are dealt out among the cores."""

        def pytest(arguments: list[str]) -> subprocess.CompletedProcess[str]:
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
            return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})

        listing = pytest(["--collect-only", *self._sizes.tests])
        tests = [line for line in listing.stdout.splitlines() if "::" in line]
        assert tests and not listing.returncode, listing.stdout + listing.stderr
        shards, passed = min(os.cpu_count() or 1, 12, len(tests)), True
        with ThreadPoolExecutor(shards) as pool:
            for shard, result in enumerate(pool.map(pytest, [tests[shard::shards] for shard in range(shards)])):
                yield f"shard {shard}", result.stdout.strip().rpartition("\n")[2]
                if result.returncode:
                    print(result.stdout, result.stderr, flush=True)
                    passed = False
        if not passed:
            sys.exit("Some tests failed.")

    def ladder(self) -> Figures:
        yield from self._shapes(list(self._sizes.ladder), "bfloat16")

    def int4(self) -> Figures:
        yield from self._shapes(list(self._sizes.ladder)[-1:], "int4")

    def vllm(self) -> Figures:
        if not find_spec("vllm"):
            yield "version", "not installed"
            return
        from benchmarks.gpu import vllm_peer

        yield from vllm_peer.measure(self._sizes)

    def trainer(self) -> Figures:
        texts = sorted((ROOT / "docs").glob("*.md"))
        with tempfile.TemporaryDirectory() as folder:
            options = [
                "--out",
                f"{folder}/run",
                "--steps",
                str(self._sizes.trainer_steps),
                "--device",
                self._sizes.device,
            ]
            subprocess.run([sys.executable, "-m", "tierserve_train", "run", "--data", *texts, *options], check=True)
        yield "steps", self._sizes.trainer_steps

    def budgets(self) -> Figures:
        """The highest request rates at which 95% of budgets are kept. A budget is twice an idle max's latency."""
        from benchmarks.budgets.drive import drive
        from benchmarks.budgets.simulator import Simulator
        from benchmarks.budgets.trials import PINNED_MAX, ROUTED, Trials
        from benchmarks.budgets.workloads import like_the_trace

        # The trial takes thousands of steps, which would be hours in the interpreter.
        stand_in = partial(Simulator, Ladder.of([Rung(open_model("random:shell-119m-285m"))]))
        engine = self._supernet()[0] if self._on_gpu else stand_in()
        tiers, calls = [tier.name for tier in engine.lineup.tiers], like_the_trace(self._sizes.requests)
        with tempfile.TemporaryDirectory() as folder:
            trials = Trials(partial(drive, engine), calls, tiers, Path(folder) / "points.json", {})
            yield "mean_budget_s", trials.typical
            concurrency = FIRST_CONCURRENCY if self._on_gpu else 1
            yield "pinned_max", (pinned := trials.highest_rate(PINNED_MAX, concurrency / trials.typical))
            yield "routed", trials.highest_rate(ROUTED, 2 * pinned)

    def products(self) -> Figures:
        from benchmarks.gpu import products
        from tierserve.backends.triton.backend import TritonBackend

        engine, ladder = self._supernet()
        [backend] = engine.backends.rungs
        assert isinstance(backend, TritonBackend)
        yield from products.measure(describe(ladder.top), backend, self._sizes.product_rows)

    def _supernet(self) -> tuple[WallClockEngine, Ladder]:
        ladder = Ladder.of([Rung(open_model(self._source))])
        pool = KV_CACHE_SHARE * torch.cuda.mem_get_info()[0] / 2**20 if self._on_gpu else 8
        engine = WallClockEngine(ladder, replace(self._config, kv_cache_mb=pool))
        freeze_heap()
        return engine, ladder

    def _shapes(self, names: list[str], dtype: DType) -> Figures:
        bandwidth, sizes = speed.bandwidth(self._sizes), self._sizes
        release_memory()
        ladder = Ladder.of([Rung(random_model(hub_spec(sizes.ladder[name]), name), dtype, name) for name in names])
        started, engine = time.monotonic(), Engine(ladder, replace(self._config, calibrate=False))
        yield "startup_seconds", time.monotonic() - started
        freeze_heap()
        for name, rate in self._rates(engine):
            yield name, rate
            if name == "one_stream_max":
                read = step_bytes(describe(ladder.top), [Run(0, sizes.tokens * 3 // 2, 1)], dtype)
                yield "bandwidth_share_max", rate * read / bandwidth

    def _rates(self, engine: Engine) -> Iterator[tuple[str, float]]:
        *lower, top = engine.lineup.tiers
        yield "one_stream_max", speed.output_rate(engine, [top.index], self._sizes)
        yield "streams_max", speed.output_rate(engine, [top.index] * self._sizes.streams, self._sizes)
        yield "prefill_max", speed.prefill_rate(engine, top.index, self._sizes)
        for tier in lower:
            yield f"one_stream_{tier.name}", speed.output_rate(engine, [tier.index], self._sizes)


def main(part: str, file: str, source: str, rehearse: str = "") -> None:
    with Path(file).open("w", buffering=1) as lines:
        for figure in getattr(Parts(source, REHEARSAL if rehearse else REAL), part)():
            print(json.dumps(figure), file=lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
