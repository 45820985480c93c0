"""Times OpenVINO GenAI in its own environment, for peers.py: python openvino_peer.py GGUF THREADS.

Each line of input is a JSON object of prompts and an output length. Each line of output is the seconds they took.
"""

import json
import sys
import time

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai  # type: ignore[import-not-found]


def main() -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.max_num_batched_tokens = 512  # so that the longest prompt goes in one step
    properties = {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
    pipeline = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", properties)
    for line in sys.stdin:
        work = json.loads(line)
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in work["prompts"]]
        config = openvino_genai.GenerationConfig(max_new_tokens=work["output"], ignore_eos=True)
        began = time.perf_counter()
        results = pipeline.generate(prompts, [config] * len(prompts))
        seconds = time.perf_counter() - began
        if any(len(result.m_generation_ids[0]) != work["output"] for result in results):
            raise RuntimeError("OpenVINO wrote fewer tokens than it was asked for.")
        print(f"seconds {seconds}", flush=True)


if __name__ == "__main__":
    main()
