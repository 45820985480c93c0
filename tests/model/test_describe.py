import json

import pytest
import torch
from safetensors.torch import load_file

from tests.backends.contract import CASES, GOLDEN
from tests.model.support import BACKENDS, IDS, VARIANTS, noisy_model, served_logits
from tierserve.model.config import parse_spec
from tierserve.model.describe import describe
from tierserve.model.module import Supernet
from tierserve.model.presets import PRESETS
from tierserve.model.source import open_model
from tierserve.model.synthetic import random_model
from tierserve.model.tensor_shapes import tier_parameters


def matrices(network):
    return [network.readout, *(m for layer in network.layers for m in (layer.qkv, layer.out, layer.up, layer.down))]


def entries(blocks):
    return sum((block.stop - block.start) * block.inputs for block in blocks)


@pytest.mark.parametrize("case", CASES)
def test_each_golden_has_the_authors_tiers_and_logits(case):
    model = open_model(str(GOLDEN / case))
    facts = json.loads((GOLDEN / case / "expected.json").read_text())
    assert [(t.name, t.width, t.ffn_width, tier_parameters(model.spec, t)) for t in model.spec.tiers] == [
        (t["name"], t["width"], t["ffn_width"], t["num_params"]) for t in facts["tiers"]
    ]
    expected = load_file(GOLDEN / case / "expected.safetensors")
    for name, logits in served_logits(model, expected["input_ids"][0].tolist()).items():
        torch.testing.assert_close(logits, expected[f"logits.{name}"][0], atol=5e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option_gives_the_plain_modules_logits(variant):
    model = noisy_model(VARIANTS[variant])
    served = [served_logits(model, backend=backend) for backend in BACKENDS]
    module = Supernet(model.spec)
    module.load_state_dict(model.weights)  # after serving, so that a weight changed in place would show
    expected = {tier.name: module(torch.tensor([IDS]), tier)[0] for tier in model.spec.tiers}
    torch.testing.assert_close(served, [expected] * len(BACKENDS), atol=1e-4, rtol=0)


def test_a_tiers_blocks_tile_its_outputs_and_hold_only_its_parameters():
    for config in VARIANTS.values():
        network = describe(noisy_model(config))
        spec = network.spec
        for tier in spec.tiers:
            read = 0
            for matrix in matrices(network):
                blocks = [block for block in matrix.blocks if tier.index in block.tiers]
                assert [block.start for block in blocks] == [0, *(block.stop for block in blocks[:-1])]
                read += entries(blocks)
            embedding_and_gains = (spec.vocab_size + 4 * spec.n_layers + 1) * tier.width
            assert read + embedding_and_gains == tier_parameters(spec, tier)


@pytest.mark.parametrize(
    ("preset", "apart"), [("shell-375m-906m", {"readout"}), ("matformer-375m-906m", {"down"})], ids=str
)
def test_tiers_share_all_that_the_maths_allows(preset, apart):
    network = describe(random_model(parse_spec(PRESETS[preset] | {"n_layers": 1, "vocab_size": 64})))
    by_name = dict(zip(("readout", "qkv", "out", "up", "down"), matrices(network), strict=True))
    assert {name for name, matrix in by_name.items() if any(4 not in b.tiers for b in matrix.blocks)} == apart
