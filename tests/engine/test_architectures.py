"""Windows, LongRoPE and the rest under the engine: chunks, the prefix cache, drafts, preemption and ladders."""

import random

import pytest
import torch

from tests.architectures import EVERY_FEATURE, ORIGINAL_CONTEXT, reference_logits, saved
from tests.engine.driving import Transcript, audit, ladder_engine, request, run
from tierserve.model.rungs import open_ladder
from tierserve.scheduling.messages import Sampling

PROMPT = random.Random(1).choices(range(1, 101), k=70)


def engine(*cases, dtype="float32", **settings):
    return ladder_engine(open_ladder([str(saved(case)[1]) for case in cases], dtype), **settings)


def requests(tier):
    """They share a prefix, and start before, at and after the original context. The first is easy to draft for."""
    prompts = [PROMPT[:6] * 5, *(PROMPT[:n] for n in (33, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT + 1, 70))]
    return [request(each, tier, 20, sampling=Sampling(seed=n), top_logprobs=1) for n, each in enumerate(prompts)]


def written(answers):
    return [[(token.id, token.score) for token in answer.tokens] for answer in answers]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("case", EVERY_FEATURE)
def test_each_token_has_transformers_log_probability_for_the_text_before_it(case, overlap):
    served = engine(case, rows=16)
    served.overlap = overlap
    for asked, answer in zip(batch := requests(0)[1:3], run(served, batch), strict=True):
        texts = [asked.prompt + answer.ids[:n] for n in range(20)]
        wanted = [
            reference_logits(case, text)[-1].log_softmax(0)[id] for text, id in zip(texts, answer.ids, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(answer.logprobs), torch.stack(wanted), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("case", EVERY_FEATURE)
def test_no_bit_depends_on_batching_caching_drafting_or_preemption(case, dtype):
    alone = engine(case, dtype=dtype, prefix_cache=False)
    wanted = written(run(alone, [each])[0] for each in requests(0))
    for setting in ({"rows": 7}, {"pages": 16}, {"speculate": "on"}):
        shared = engine(case, dtype=dtype, **setting)
        for _ in range(2):
            assert written(answers := run(shared, requests(0))) == wanted
        assert "pages" in setting or answers[-1].prefill.cached_tokens == 64


@pytest.mark.parametrize("cases", [("gemma 3", "phi-4-mini"), ("phi-3.5", "mistral"), ("qwen3", "smollm3")], ids=str)
def test_unlike_architectures_make_a_ladder_and_draft_for_one_another(cases):
    ladder = engine(*cases, speculate="on")
    for tier in ladder.lineup.tiers:
        wanted = written(run(engine(tier.model), requests(0)))
        ladder.submit(batch := requests(tier.index))
        transcript = Transcript(ladder)
        while ladder.busy:
            transcript.step()
            audit(ladder)
        assert written(transcript.finish(batch)) == wanted
    assert any(report.drafts for report in transcript.reports)
