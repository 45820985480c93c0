import math

import pytest
import torch

from tests.backends.contract import GOLDEN
from tests.model.support import BACKENDS, SMALL, noisy_model, served_logits
from tierserve import LLM
from tierserve.model.config import parse_spec
from tierserve.model.module import Supernet
from tierserve.model.rotary import rotary_table


def test_a_rounded_table_rounds_the_position_the_frequency_their_product_and_its_cosine():
    def rounded(value):
        return torch.tensor(value, dtype=torch.float32).bfloat16().item()

    spec = parse_spec({"head_dim": 8, "rope_rounding": "bfloat16"})
    table = rotary_table(spec, spec.rotary(0), 600)
    for position in (0, 7, 256, 257, 599):
        angles = [rounded(rounded(position) * rounded(10_000 ** (-pair / 4))) for pair in range(4)]
        assert table[position].tolist() == [rounded(f(angle)) for f in (math.cos, math.sin) for angle in angles]
    assert torch.equal(table[256], table[257])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_server_and_the_trainer_round_alike(backend):
    ids = [7 * position % 61 for position in range(50)]
    exact, model = (noisy_model(SMALL | {"rope_rounding": each}) for each in ("none", "bfloat16"))
    module = Supernet(model.spec).requires_grad_(False)
    module.load_state_dict(model.weights)
    top = model.spec.tiers[-1]
    logits = served_logits(model, ids, backend)[top.name]
    torch.testing.assert_close(logits, module(torch.tensor([ids]), top)[0], atol=1e-4, rtol=0)
    assert (logits - served_logits(exact, ids, backend)[top.name]).abs().max() > 1e-3


def test_the_flag_overrides_the_models_setting():
    def text(rounding):
        llm = LLM(GOLDEN / "matformer_hub", dtype="float32", kv_cache_mb=4, rope_rounding=rounding)
        return [each.token_ids for each in llm.generate(["a", "b", "c", "d"] * 8, max_tokens=60, seed=1)]

    assert text("auto") == text("none") != text("bfloat16")
