import json
import math

import pytest

from tests.backends.contract import GOLDEN
from tests.model.support import VARIANTS
from tierserve.errors import ModelError
from tierserve.model.config import OWN_RULES, RULES, parse_spec, spec_json
from tierserve.model.presets import PRESETS
from tierserve.model.tensor_shapes import tensor_shapes, tier_parameters

PAPER = json.loads((GOLDEN / "paper_configs.json").read_text())
SCALES = {"scale1": "119m-285m", "scale2": "375m-906m", "scale3": "675m-1.69b"}


def preset_name(paper_name):
    if paper_name == "proxy":
        return "standalone-proxy"
    scale, family = paper_name.replace("fully_", "fully-").split("_", 1)
    family, *width = family.split("_")
    return "-".join([family, SCALES[scale], *width])


def test_the_presets_are_the_papers_models():
    assert {name: parse_spec(config) for name, config in PRESETS.items()} == {
        preset_name(name): parse_spec(entry["model"]) for name, entry in PAPER.items()
    }


@pytest.mark.parametrize("name", PAPER)
def test_parameter_counts_are_the_papers(name):
    spec = parse_spec(PAPER[name]["model"])
    assert [tier_parameters(spec, tier) for tier in spec.tiers] == PAPER[name]["num_params"]
    assert sum(map(math.prod, tensor_shapes(spec).values())) == PAPER[name]["stored_params"]


def test_defaults_depend_on_the_type_and_null_asks_for_them():
    assert parse_spec({"alpha": None, "trained": None}) == parse_spec(PAPER["scale1_shell"]["model"])
    assert parse_spec({"type": "dense"}) == parse_spec(PAPER["scale1_fully_elastic"]["model"])


def test_explicit_keys_win_over_the_parameterization():
    spec = parse_spec({"base_width": 256, "parameterization": "sp", "ffn_expansion": 2})
    assert (spec.width_multiplier, spec.ffn_expansion, spec.internal_scaling, spec.alpha) == (1, 2, False, 1)


def test_every_spec_survives_being_written():
    ours = {"tier_names": {4: "tiny"}, "tier_losses": {8: 3.25}, "keep_trunk_norm": True}
    llama = {"type": "llama", "n_heads": 8, "n_kv_heads": 2, "rope_theta": 1e5, "tie_embeddings": True}
    for config in (*VARIANTS.values(), ours, llama):
        spec = parse_spec(config)
        assert parse_spec(json.loads(json.dumps(spec_json(spec)))) == spec


def test_our_keys_and_their_version_are_written_only_when_used():
    assert not spec_json(parse_spec({})).keys() & {"format_version", *OWN_RULES}
    assert spec_json(parse_spec({"tier_losses": {"4": 3.4}}))["format_version"] == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"format_version": 2, "a_later_key": 1}, "format_version 2 .* upgrade tierserve"),
        ({"n_layer": 3}, "did you mean 'n_layers'"),
        ({"n_layers": True}, "'n_layers' must be a whole number"),
        ({"supported": [4, 4]}, "increasing list"),
        ({"trained": [3]}, "drawn from 'supported'"),
        ({"head_dim": 48}, "must divide 'base_width'"),
        ({"head_dim": 1}, "must be even"),
        ({"norm": "batch"}, "one of rms, layer"),
        ({"n_kv_heads": 1}, "type llama"),
        ({"type": "llama", "n_heads": 9, "n_kv_heads": 2}, "multiple of the 2 KV heads"),
        ({"tier_names": {"4": "MAX"}}, "name of its own"),
        ({"tier_names": {"4": "a:b"}}, "a name of letters"),
        ({"tier_names": {"4": "auto"}}, "other than 'auto'"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_cause(config, message):
    with pytest.raises(ModelError, match=message):
        parse_spec(config)


def test_no_key_takes_a_value_of_the_wrong_kind():
    for key in RULES:
        sound = {"architecture": "text", "biases": [], "rotaries": [], "windows": []}.get(key)
        for value in (each for each in ("text", [], [[1]], {"a": 1}, math.nan) if each != sound):
            with pytest.raises(ModelError, match=key):
                parse_spec({key: value})
