"""One joint training step, against five separate passes and against dense, zero-padded matrices.

python -m benchmarks.training_speed [--device cuda --layers 32 --batch-size 8]

The model has the widths of `shell-119m-285m`, with its layers and its vocabulary cut in the same proportion.
Every step is whole: forward, backward, clipping and AdamW.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from benchmarks import figures
from benchmarks.figures import TIMES, Figure
from benchmarks.roofline import measure_roofline
from tierserve.model.config import parse_spec
from tierserve.model.module import StairLinear
from tierserve.model.presets import PRESETS
from tierserve_train.config import Config, Data, System
from tierserve_train.learning.flops import product_flops, token_flops
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.losses import working_dtype
from tierserve_train.learning.world import World
from tierserve_train.progress import table

JOINT = "joint"


def separate_passes(learner: Learner) -> None:
    learner.loss.passes = lambda sizes: [[size] for size in sizes]  # type: ignore[method-assign]


def dense_matrices(learner: Learner) -> None:
    def product(layer: StairLinear, x: Tensor, size: int) -> Tensor:
        rows = [row.to(working_dtype(x)) for row in layer.rows(size)]
        return F.linear(x, torch.cat([F.pad(row, (0, x.shape[-1] - row.shape[1])) for row in rows]))

    for layer in learner.module.modules():
        if isinstance(layer, StairLinear):
            layer.forward = partial(product, layer)  # type: ignore[method-assign]


WAYS: dict[str, Callable[[Learner], None]] = {
    JOINT: lambda learner: None,
    "five separate passes": separate_passes,
    "dense, zero-padded": dense_matrices,
}


def peak_operations(world: World) -> float:
    """The cores' multiply-add rate where it can be measured, and otherwise that of a large matrix product."""
    if world.device.type == "cpu":
        peaks = measure_roofline(torch.get_num_threads()).operations_per_second
        if peak := peaks.get(str(world.dtype).removeprefix("torch.")):
            return peak
    return product_flops(world.device, world.dtype)


def peak_memory(learner: Learner, step: Callable[[], object]) -> int:
    """The most bytes that tensors hold during a step: the lasting state, and what the step allocates."""
    learner.optimizer.zero_grad()
    state = sum(tensor.nbytes for tensor in learner.state().values())
    if learner.world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return state + torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return state + int(changes.cumsum(0).max())


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    cut = {"n_layers": args.layers, "vocab_size": 50432 * args.layers // 32, "seq_len": args.seq_len}
    spec = parse_spec(PRESETS["shell-119m-285m"] | cut)
    system = System(device=args.device, precision=args.precision, micro_batch=args.batch_size)
    world, ids = World.alone(system), torch.randint(spec.vocab_size, (args.batch_size, args.seq_len + 1))
    steps, memory = {}, {}
    for name, change in WAYS.items():
        learner = Learner(spec, Config(data=Data(args.batch_size), system=system), world)
        learner.initialise()
        change(learner)
        steps[name] = partial(learner.step, 2, (ids[:, :-1], ids[:, 1:]), spec.trained)
        memory[name] = peak_memory(learner, steps[name])  # which also warms it up
    rounds = [{name: _seconds(step) for name, step in steps.items()} for _ in range(args.rounds)]

    speeds = {name: args.batch_size * args.seq_len / median(each[name] for each in rounds) for name in steps}
    peak = peak_operations(world)
    rows = [
        (
            name,
            f"{speed:,.0f}",
            f"{speeds[JOINT] / speed:.2f}",
            f"{speed * token_flops(spec, spec.trained, args.seq_len) / peak:.0%}",
            f"{memory[name] / 1e6:,.0f} MB",
        )
        for name, speed in speeds.items()
    ]
    print(table(("step", "tokens/s", "joint is faster by", "useful share of peak", "peak memory"), rows))
    targets = zip([name for name in WAYS if name != JOINT], (2.7, 1.1), strict=True)
    gains = [
        Figure(f"Joint against {name}", speeds[JOINT] / speeds[name], least, form=TIMES) for name, least in targets
    ]
    print(f"\n{figures.table(gains)}")
    print(f"\n{world.device.type}, {torch.get_num_threads()} threads, {world.dtype}, peak {peak / 1e9:,.0f} GFLOP/s")


if __name__ == "__main__":
    main()
