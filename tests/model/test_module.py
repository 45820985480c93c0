import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tierserve.model.config import parse_spec
from tierserve.model.module import Supernet

GOLDEN = Path(__file__).parents[1] / "golden"


def golden_module(case):
    module = Supernet(parse_spec(json.loads((GOLDEN / case / "model.json").read_text())))
    module.load_state_dict(load_file(GOLDEN / case / "model.safetensors"))
    return module.requires_grad_(False)


@pytest.mark.parametrize("case", ["shell", "shell_uneven", "standalone", "stairformer", "matformer", "fully_elastic"])
def test_logits_match_the_authors(case):
    module, expected = golden_module(case), load_file(GOLDEN / case / "expected.safetensors")
    for tier in module.spec.tiers:
        logits = module(expected["input_ids"], tier)
        torch.testing.assert_close(logits, expected[f"logits.{tier.name}"], atol=5e-4, rtol=0)


@pytest.mark.parametrize("case", ["shell", "shell_uneven", "stairformer"])
def test_one_trunk_pass_gives_every_nested_tier(case):
    module, ids = golden_module(case), torch.arange(40).view(2, 20)
    hidden = module.trunk(ids, module.spec.supported[-1])
    for tier in module.spec.tiers:
        torch.testing.assert_close(module.logits(hidden, tier.size), module(ids, tier), atol=5e-4, rtol=0)
