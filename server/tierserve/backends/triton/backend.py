"""Records the forward pass once per padded row count, and replays it for every step."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tierserve.backends.base import Backend, Backends, Setup
from tierserve.backends.batch import Batch, SamplingBatch, padded_counts, power_of_two
from tierserve.backends.forward import forward
from tierserve.backends.kv_pool import KVPool
from tierserve.backends.triton.descriptor import staging_buffer
from tierserve.backends.triton.kernels.hardware import INTERPRETED
from tierserve.backends.triton.kernels.sample import sample_rows
from tierserve.backends.triton.launch import Launch, compile_ahead
from tierserve.backends.triton.memory import Memory, Workspace
from tierserve.backends.triton.recorder import Recorder
from tierserve.backends.triton.tiles import INTERPRETER, Target
from tierserve.errors import TierserveError
from tierserve.model.blocks import Network


def load_triton(rungs: Sequence[tuple[Network, Setup]], pool: KVPool) -> Backends:
    workspace = Workspace(pool)
    # The top rung loads first, so that the others can reuse its activations.
    loaded: list[Backend] = [TritonBackend(*rungs[index], workspace, index) for index in reversed(range(len(rungs)))]
    return Backends(loaded[::-1], pool.layout, pool.clear)


class TritonBackend:
    name = "triton"

    def __init__(self, network: Network, setup: Setup, workspace: Workspace | None = None, rung: int = 0) -> None:
        check_setup(setup)
        self.setup, self.vocab_size = setup, network.spec.vocab_size
        self.memory = Memory(network.spec, setup, workspace, rung)
        self.recordings = record(network, setup, self.memory, INTERPRETER if INTERPRETED else Target.of(setup.device))
        self.replays: dict[int, Callable[[], None]] = {
            rows: partial(_run, recording.trunk) for rows, recording in self.recordings.items()
        }
        if not INTERPRETED:
            self._capture()

    def forward(self, batch: Batch, previous: Tensor | None) -> Tensor:
        rows, outputs = power_of_two(len(batch.tokens)), len(batch.output_rows)
        recording = self.recordings[rows]
        recording.step.upload(batch)
        self.memory.page_table.upload(batch)
        if previous is not None:
            self.memory.previous[: len(previous)].copy_(previous)
        self.replays[rows]()
        if outputs:
            # The launch is sized for the block with most outputs. A block that tiers share may have all of them.
            most = recording.step.row_layout.most_outputs if recording.separate_readouts else outputs
            recording.readouts[power_of_two(most)]()
        return self.memory.logits[:outputs, : self.vocab_size]

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        keys = draws.keys.view(np.int32)
        fields = [draws.temperature, draws.top_k, draws.top_p, draws.min_p, keys[0::2], keys[1::2]]
        host = staging_buffer(len(logits) * len(fields), logits.device)
        host.numpy().reshape(-1, len(fields)).T[:] = [field.view(np.int32) for field in fields]
        chosen = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
        if len(logits):
            _sampler(logits, host.to(logits.device, non_blocking=True), chosen, self.setup.sampled_ids)()
        return chosen

    def _capture(self) -> None:
        """Captures the CUDA graphs. No kernel may load during a capture, so each first runs on an empty step."""
        launches = every_launch(self.recordings, self.memory)
        compile_ahead(launches, self.setup.threads)
        _run(launches)
        for rows, run in self.replays.items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                run()
            graph.replay()  # the first replay uploads the graph
            self.replays[rows] = graph.replay
        torch.cuda.synchronize()


def check_setup(setup: Setup) -> None:
    if setup.device.type != "cuda" and not INTERPRETED:
        raise TierserveError("The Triton back end needs --device cuda, or TRITON_INTERPRET=1 to run it slowly.")


def record(network: Network, setup: Setup, memory: Memory, target: Target) -> dict[int, Recorder]:
    recordings = {}
    for rows in reversed(padded_counts(setup.max_rows)):
        recordings[rows] = Recorder(network.spec, setup, memory, target, rows)
        forward(network, recordings[rows])
    return recordings


def every_launch(recordings: dict[int, Recorder], memory: Memory) -> list[Launch]:
    settings = torch.zeros(8, dtype=torch.int32, device=memory.device)
    launches = [_sampler(memory.logits[:1], settings, memory.previous, 1)]
    for recording in recordings.values():
        launches += [*recording.trunk, *recording.readouts.values()]
    return launches


def _sampler(logits: Tensor, settings: Tensor, chosen: Tensor, ids: int) -> Launch:
    count = min(ids, logits.shape[1])
    arguments = {
        "logits": logits,
        "settings": settings,
        "chosen": chosen,
        "pitch": logits.stride(0),
        "count": count,
        "IDS": 4096,
    }
    return Launch(sample_rows, (len(logits),), arguments, warps=16)


def _run(launches: list[Launch]) -> None:
    for launch in launches:
        launch()
