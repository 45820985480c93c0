from argparse import ArgumentParser

import pytest
import torch
from safetensors.torch import load_file

from tests.backends.contract import CASES, GOLDEN
from tests.model.support import VARIANTS, noisy_model, served_logits
from tierserve.cli import extract as command
from tierserve.errors import TierserveError
from tierserve.model.extract import extract
from tierserve.model.formats.export import write_model
from tierserve.model.source import open_model
from tierserve.model.tensor_shapes import tier_parameters


def run(*arguments):
    parser = ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([*map(str, arguments)]))


@pytest.mark.parametrize("case", CASES)
def test_each_tier_written_by_the_command_gives_the_authors_logits(case, tmp_path):
    expected, spec = load_file(GOLDEN / case / "expected.safetensors"), open_model(str(GOLDEN / case)).spec
    for tier in spec.tiers:
        run(GOLDEN / case, "--tier", tier.name.upper(), "--out", tmp_path / tier.name)
        model = open_model(str(tmp_path / tier.name))
        top = model.spec.tiers[-1]
        assert (top.name, tier_parameters(model.spec, top)) == (tier.name, tier_parameters(spec, tier))
        logits = served_logits(model, expected["input_ids"][0].tolist())[tier.name]
        torch.testing.assert_close(logits, expected[f"logits.{tier.name}"][0], atol=5e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_tier_kept_has_the_supernets_logits_under_each_option(variant, tmp_path):
    supernet = noisy_model(VARIANTS[variant])
    expected = served_logits(supernet)
    for tier in supernet.spec.tiers:
        write_model(extract(supernet, tier), tmp_path)
        served = served_logits(open_model(str(tmp_path)))
        assert len(served) == (1 if supernet.spec.type == "dense" else tier.index + 1)
        torch.testing.assert_close(served, {name: expected[name] for name in served}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["shell:", "matformer:"])
def test_a_tier_keeps_its_name_and_loss(variant):
    supernet = noisy_model(VARIANTS[variant] | {"tier_names": {3: "middle"}, "tier_losses": {3: 2.5, 5: 2.25}})
    top = extract(supernet, supernet.spec.tier("middle")).spec.tiers[-1]
    assert (top.name, top.loss) == ("middle", 2.5)


def test_bfloat16_is_written_on_request(tmp_path):
    run(GOLDEN / "matformer", "--tier", "low", "--out", tmp_path, "--dtype", "bfloat16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "model.json").write_text("mine")
    for out in (tmp_path, tmp_path / "model.json"):
        with pytest.raises(TierserveError, match="new or empty folder"):
            run(GOLDEN / "shell", "--tier", "low", "--out", out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_unknown_tier_lists_the_known_and_writes_nothing(tmp_path):
    with pytest.raises(TierserveError, match="low, medium, high, extra, max"):
        run(GOLDEN / "shell", "--tier", "huge", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
