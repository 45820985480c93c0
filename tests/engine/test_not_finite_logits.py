"""Neither logit processing nor a score hides logits that are not finite, or fails on them."""

from dataclasses import replace

import pytest
import torch

from tests.backends.contract import GOLDEN, draws
from tests.engine.driving import make_engine, request
from tierserve.backends.sampling import NOT_FINITE, sample
from tierserve.engine.logit_processing import LogitsProcessor
from tierserve.engine.scoring import Scoring
from tierserve.model.tokenization.vocabulary import read_vocabulary
from tierserve.scheduling.messages import Sampling
from tierserve.scheduling.step import Results

pytestmark = pytest.mark.timeout(60)
IDS, PROMPT = 272, b"aaa"
ONLY_A = Sampling(grammar='start: "a"')


def sequences(*requests):
    engine = make_engine()
    engine.submit(requests)
    return [engine.scheduler.outputs.sequences[each.id] for each in requests]


def random_logits(rows):
    return torch.randn(rows, IDS, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("sampling", "forced"), [(replace(ONLY_A, repetition_penalty=2), {}), (Sampling(), {len(PROMPT): ord("a")})]
)
def test_logit_processing_does_not_hide_a_broken_row(value, sampling, forced):
    [sequence] = sequences(request(PROMPT, 0, sampling=sampling, min_tokens=1, stop_ids=frozenset([256])))
    sequence.forced = forced
    logits = random_logits(4)
    logits[1] = logits[2, ord("a")] = logits[3, 256] = value
    processor = LogitsProcessor(read_vocabulary(GOLDEN / "shell"), IDS)
    for row in logits:
        processor.process(row, sequence, len(PROMPT))
    assert sample(logits, draws(4)).tolist() == [ord("a"), *[NOT_FINITE] * 3]


@pytest.mark.parametrize(
    ("fields", "position", "broken_tier", "fails"),
    [
        ({"top_logprobs": 2}, len(PROMPT), 1, True),
        ({"top_logprobs": 0, "score_prompt": True}, 1, 1, True),
        ({"top_logprobs": 0, "tier_logprobs": True}, len(PROMPT), 0, True),
        ({"top_logprobs": 0}, len(PROMPT), 0, False),  # it is only probed there
    ],
)
def test_a_broken_score_fails_its_own_output_and_is_no_divergence(fields, position, broken_tier, fails):
    outputs = [(each, 1, position) for each in sequences(request(PROMPT, 1, **fields), request(PROMPT, 1, **fields))]
    scoring = Scoring(outputs, probed=2)
    logits = random_logits(len(scoring.reads))
    logits[scoring.reads.index((0, broken_tier))] = torch.nan
    samples = sample(logits, draws(len(logits)))
    computed = [tensor.tolist() for tensor in scoring.compute(logits, samples)]
    results = scoring.read(Results(samples.tolist(), {}, {}, []), computed)
    assert [id == NOT_FINITE for id in results.ids] == [fails, False]
    assert [(served, lower, 0 < kl < 10) for served, lower, kl in results.divergences] == [(1, 0, True)]
