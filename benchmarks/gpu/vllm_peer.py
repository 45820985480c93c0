"""vLLM on the ladder's top shape, with random weights and the workloads of speed.py."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import vllm  # type: ignore[import-not-found]

from benchmarks.gpu.sizes import Sizes


def measure(sizes: Sizes) -> Iterator[tuple[str, object]]:
    config, generator = list(sizes.ladder.values())[-1], np.random.default_rng(0)
    yield "version", vllm.__version__
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": sizes.long_prompt + 1}
        llm = vllm.LLM(folder, dtype="bfloat16", max_num_seqs=sizes.streams, **options)

        def seconds(streams: int, prompt: int, output: int) -> float:
            sampling = vllm.SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False)
            times = []
            for _ in range(sizes.repeats):
                prompts = generator.integers(config["vocab_size"], size=(streams, prompt)).tolist()
                began = time.perf_counter()
                answers = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
                times.append(time.perf_counter() - began)
                assert all(len(answer.outputs[0].token_ids) == output for answer in answers)
            return statistics.median(times)

        yield "one_stream_max", sizes.tokens / seconds(1, sizes.tokens, sizes.tokens)
        yield "streams_max", sizes.streams * sizes.tokens / seconds(sizes.streams, sizes.tokens, sizes.tokens)
        yield "prefill_max", sizes.long_prompt / seconds(1, sizes.long_prompt, 1)
