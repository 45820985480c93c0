"""The hub layout, whose real config.json we have never seen."""

import pytest

from tests.model.support import copy_golden, edit_json
from tierserve.errors import ModelError
from tierserve.model.config import parse_spec
from tierserve.model.formats.released import released_sources, released_spec
from tierserve.model.presets import PRESETS
from tierserve.model.source import open_model


@pytest.fixture
def folder(tmp_path):
    return copy_golden("matformer_hub", tmp_path)


def hub_shapes(preset, **changes):
    sources = released_sources(parse_spec(PRESETS[preset] | changes))
    return {name: shape for parts in sources.values() for name, shape in parts.items()}


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("matformer")])
def test_the_papers_models_are_known_by_shape_alone(preset):
    config = {"architectures": ["Whatever"], "hidden": 1, "torch_dtype": "float32"}
    assert released_spec(config, hub_shapes(preset)) == parse_spec(PRESETS[preset] | {"rope_rounding": "bfloat16"})


def test_only_the_papers_own_models_have_rounded_angles_unless_the_configuration_says(folder):
    assert open_model(str(folder)).spec.rope_rounding == "none"
    assert released_spec({"rope_rounding": "none"}, hub_shapes("matformer-375m-906m")).rope_rounding == "none"


def test_known_keys_come_before_the_preset():
    config = {"head_dim": 64, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096, "seq_len": None}
    spec = released_spec(config, hub_shapes("matformer-375m-906m", gated_attention=False))
    assert (spec.head_dim, spec.norm_eps, spec.seq_len, spec.ffn_hidden) == (64, 1e-6, 4096, 128)
    assert not spec.gated_attention


def test_what_shapes_and_the_model_card_tell_need_not_be_given(folder):
    whole = open_model(str(folder)).spec
    edit_json(folder / "config.json", vocab_size=None, n_layers=None, base_width=None, mode=None, residual_scale=None)
    assert open_model(str(folder)).spec == whole


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ffn_hidden": None, "supported": None}, "do not tell its ffn_hidden, supported: add these keys"),
        ({"head_dim": None}, "do not tell its head_dim: add that key to config.json"),
        ({"ffn_hidden": 16}, "must be the tensors' FFN width, 408"),
        ({"mode": "full"}, "MatFormer only"),
    ],
)
def test_the_rest_is_asked_for_and_never_guessed(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        open_model(str(folder))
