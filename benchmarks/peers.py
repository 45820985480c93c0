"""tierserve against llama.cpp and OpenVINO, on the same weights and threads. README.md here has the set-up.

All engines stay loaded and take turns, round after round, so that a drift in the machine's speed falls on all alike.
"""

import argparse
import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.costs import Run, operations, step_bytes
from benchmarks.figures import TIMES, Figure, markdown, table
from benchmarks.harness import free_port, launch, machine, serve
from benchmarks.roofline import Roofline, measure_roofline
from benchmarks.streams import seconds_for
from tierserve.bench.workload import Call
from tierserve.model.blocks import Network
from tierserve.model.describe import describe
from tierserve.model.lineup import DType
from tierserve.model.source import open_model

Timer = Callable[[list[Call]], float]
DTYPES: tuple[DType, ...] = ("bfloat16", "int8", "int4")
LLAMA_CPP_KINDS, OPENVINO_KINDS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M"), ("F16", "Q8_0", "Q4_0")
BITS = {"bfloat16": 16, "BF16": 16, "F16": 16, "int8": 8, "Q8_0": 8, "int4": 4, "Q4_0": 4, "Q4_K_M": 4}
# Our speed over the best peer's, for each workload in turn.
TARGETS = {
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"): (1.5, 1.5, 1.0),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "int8"): (2, 2.5, 1.25),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "int8"): (1.4, 1.6, 1.25),
    ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "int4"): (1.4, 1.6, 1.2),
}


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt: int
    output: int

    @property
    def tokens(self) -> int:
        """Those that its speed counts."""
        return self.streams * (self.output if self.output > 1 else self.prompt)

    def calls(self, output: int) -> list[Call]:
        return [Call(0, self.prompt, output)] * self.streams

    def least_seconds(self, network: Network, dtype: DType, limits: Roofline) -> float:
        """If each step took only as long as its reading or its arithmetic, whichever is longer."""
        top, peak = network.spec.tiers[-1].index, limits.operations_per_second.get(dtype, float("inf"))
        runs = [Run(top, 0, self.prompt), *(Run(top, self.prompt + done, 1) for done in range(self.output - 1))]
        steps = [[run] * self.streams for run in runs]
        return sum(
            max(step_bytes(network, step, dtype) / limits.bytes_per_second, operations(network, step) / peak)
            for step in steps
        )


WORKLOADS = (Workload("1 stream", 1, 16, 192), Workload("16 streams", 16, 16, 96), Workload("Prefill", 1, 512, 1))


@contextmanager
def tierserve(args: argparse.Namespace, dtype: DType) -> Iterator[Timer]:
    flags = ["--backend", "native", "--dtype", dtype, "--threads", args.threads, "--speculate", "off"]
    with serve(args.model, *flags) as server:
        yield lambda calls: seconds_for(server.url, calls, args.stream)


@contextmanager
def llama_cpp(args: argparse.Namespace, kind: str) -> Iterator[Timer]:
    port = free_port()
    command = [args.llama_server, "-m", f"{args.gguf}-{kind}.gguf", "--host", "127.0.0.1", "--port", port]
    with launch([*command, "-t", args.threads, "-np", 16, "-c", 12288, "-fa", "on"], port, "/health") as server:
        yield lambda calls: seconds_for(server.url, calls, args.stream)


@contextmanager
def openvino(args: argparse.Namespace, kind: str) -> Iterator[Timer]:
    """It runs in process, and so pays nothing for HTTP."""
    script = Path(__file__).with_name("openvino_peer.py")
    command = [args.openvino_python, "-P", script, f"{args.gguf}-{kind}.gguf", str(args.threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def timer(calls: list[Call]) -> float:
            work = {"prompts": [call.prompt_ids() for call in calls], "output": calls[0].output}
            print(json.dumps(work), file=peer.stdin, flush=True)
            for line in peer.stdout or ():
                if line.startswith("seconds "):
                    return float(line.split()[1])
            raise RuntimeError("OpenVINO ended early: see its output above.")

        yield timer


def best_speeds(engines: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    """Tokens a second, by engine and workload."""
    for timer in engines.values():
        for workload in WORKLOADS:
            timer(workload.calls(min(workload.output, 4)))  # to compile, allocate and touch what it needs
    best = {name: [0.0] * len(WORKLOADS) for name in engines}
    for _ in range(rounds):
        for index, workload in enumerate(WORKLOADS):
            for name, timer in engines.items():
                best[name][index] = max(best[name][index], workload.tokens / timer(workload.calls(workload.output)))
    return best


def figures(speeds: dict[str, list[float]], model: str, dtype: DType, limits: Roofline) -> Iterator[Figure]:
    network, targets = describe(open_model(model)), TARGETS.get((model, dtype), [None] * len(WORKLOADS))
    peers = [name for name in speeds if not name.startswith("tierserve") and BITS[name.split()[1]] >= BITS[dtype]]
    for index, (workload, target) in enumerate(zip(WORKLOADS, targets, strict=True)):
        name, ours = f"{dtype}, {workload.name.lower()}", speeds[f"tierserve {dtype}"][index]
        if peers:
            ratio = ours / max(speeds[peer][index] for peer in peers)
            yield Figure(f"{name}, over the best peer at {BITS[dtype]} bits or more", ratio, target, form=TIMES)
        bound = workload.tokens / workload.least_seconds(network, dtype, limits)
        yield Figure(f"{name}, as a share of the machine's limit", ours / bound, form="{:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", metavar="STEM", help="the same model as STEM-BF16.gguf, STEM-Q8_0.gguf and so on")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--bits", nargs="+", type=int, default=[16, 8, 4], help="of the peers, if not all fit at once")
    parser.add_argument("--llama-server", type=Path, help="a build for this processor")
    parser.add_argument("--openvino-python", type=Path, help="of an environment that has openvino-genai")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream", action="store_true", help="have the servers send each token as an event")
    args = parser.parse_args()
    if (args.llama_server or args.openvino_python) and not args.gguf:
        parser.error("a peer needs --gguf")

    starts = {f"tierserve {dtype}": tierserve(args, dtype) for dtype in args.dtypes}
    if args.llama_server:
        starts |= {f"llama.cpp {kind}": llama_cpp(args, kind) for kind in LLAMA_CPP_KINDS if BITS[kind] in args.bits}
    if args.openvino_python:
        starts |= {f"OpenVINO {kind}": openvino(args, kind) for kind in OPENVINO_KINDS if BITS[kind] in args.bits}
    limits = measure_roofline(args.threads)
    with ExitStack() as stack:
        speeds = best_speeds({name: stack.enter_context(start) for name, start in starts.items()}, args.rounds)
    limits = limits.best(measure_roofline(args.threads))
    print(f"{args.model} on {args.threads} threads\n{machine()}\n{limits}\n")
    rows = ([name, *(f"{value:,.{int(value < 100)}f}" for value in values)] for name, values in speeds.items())
    print(markdown(["Tokens a second", *(workload.name for workload in WORKLOADS)], rows), end="\n\n")
    print(table(figure for dtype in args.dtypes for figure in figures(speeds, args.model, dtype, limits)))


if __name__ == "__main__":
    main()
