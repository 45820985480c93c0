import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.published import CONFIGS
from tests.architectures import CASES, EVERY_FEATURE, ORIGINAL_CONTEXT, published_config, reference_logits, saved, shape
from tests.backends.contract import build, check_window
from tests.model.support import BACKENDS, edit_json, served_logits
from tierserve.backends.native.backend import NativeBackend
from tierserve.errors import ModelError
from tierserve.model import architectures
from tierserve.model.architectures import adapters, hub_spec
from tierserve.model.extract import extract
from tierserve.model.formats.export import write_model
from tierserve.model.source import open_model
from tierserve.model.tensor_shapes import tier_parameters

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = random.Random(0).choices(range(101), k=90)


def opened(case):
    return open_model(str(saved(case)[1]))


def copy(case, folder):
    return shutil.copytree(saved(case)[1], folder / "copy")


def prefill_then_decode(driver, ids):
    cuts = [0, 23, *range(len(ids) - 6, len(ids) + 1)]
    steps = [[(len(ids), 0, start, ids[start:stop])] for start, stop in pairwise(cuts)]
    return torch.cat([driver.step(runs, horizon=len(ids))[len(ids)] for runs in steps])


def test_every_adapter_has_cases():
    assert {opened(case).spec.architecture for case in CASES} == {adapter.name for adapter in adapters()}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_within_and_past_the_window_and_the_original_context(case, backend):
    driver = build(backend, opened(case))
    for ids in (IDS[:ORIGINAL_CONTEXT], IDS[: ORIGINAL_CONTEXT + 1], IDS):
        torch.testing.assert_close(prefill_then_decode(driver, ids), reference_logits(case, ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("int8", 0.08)])
@pytest.mark.parametrize("case", EVERY_FEATURE)
def test_narrower_dtypes_stay_close_to_transformers(case, dtype, tolerance):
    wanted = reference_logits(case, IDS)
    for backend in BACKENDS if dtype == "bfloat16" else [NativeBackend]:
        assert (
            prefill_then_decode(build(backend, opened(case), dtype), IDS) - wanted
        ).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("case", CASES)
def test_the_old_spelling_the_new_and_an_extract_are_one_model(case, tmp_path):
    model, old = opened(case), published_config(case)
    assert "rope_parameters" in (saved(case)[1] / "config.json").read_text()
    assert hub_spec(old) == model.spec
    (tier,) = model.spec.tiers
    write_model(extract(model, tier), tmp_path)
    assert torch.equal(*(served_logits(each)[tier.name] for each in (model, open_model(str(tmp_path)))))
    if "text_config" not in old:
        assert tier_parameters(model.spec, tier) == saved(case)[0].num_parameters()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_pages_before_the_window_are_never_read(backend):
    check_window(opened("mistral"), backend)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_layouts_of_a_multimodal_checkpoint_are_read(prefix, tmp_path):
    folder, wanted = copy("gemma 3, multimodal", tmp_path), served_logits(opened("gemma 3, multimodal"))
    weights = load_file(folder / "model.safetensors")
    assert any("vision_tower" in name for name in weights)
    text = {name.split("language_model.")[-1].removeprefix("model."): name for name in weights if "language" in name}
    save_file({prefix + ours: weights.pop(name) for ours, name in text.items()} | weights, folder / "model.safetensors")
    torch.testing.assert_close(served_logits(open_model(str(folder))), wanted, atol=0, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_shape_has_the_parameters_that_transformers_gives_it(name):
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIGS[name]))
    spec = hub_spec(CONFIGS[name])
    assert tier_parameters(spec, spec.tiers[0]) == reference.num_parameters()


def test_the_manuals_example_adds_an_architecture_in_one_file(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (tmp_path / "seed_oss.py").write_text(manual.split("```python\n")[1].split("```")[0])
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    monkeypatch.setattr(architectures, "adapters", adapters.__wrapped__)
    monkeypatch.setitem(CASES, "seed", ("seed_oss", shape(2, 40, 27, 4, 2, head_dim=14)))
    logits = prefill_then_decode(build(NativeBackend, opened("seed")), IDS)
    torch.testing.assert_close(logits, reference_logits("seed", IDS), atol=2e-4, rtol=0)


def test_yarn_extends_the_context_that_the_configuration_leaves_short():
    assert hub_spec(published_config("qwen2, yarn") | {"max_position_embeddings": 40}).seq_len == 160


def test_layer_types_make_the_pattern_of_windows_needless():
    config = published_config("gemma 3, wide heads")
    assert hub_spec(config | {"sliding_window_pattern": None}) == hub_spec(config)


def test_a_stored_head_is_used_even_if_the_configuration_ties_it(tmp_path):
    folder = copy("llama", tmp_path)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert torch.equal(open_model(str(folder)).weights["readout.weight"], saved("llama")[0].lm_head.weight)


def test_shards_are_read_and_a_missing_one_or_one_outside_the_folder_is_refused(tmp_path):
    saved("llama")[0].save_pretrained(tmp_path, max_shard_size="20KB")
    shutil.copy(saved("llama")[1] / "tokenizer.json", tmp_path)
    torch.testing.assert_close(*map(served_logits, (open_model(str(tmp_path)), opened("llama"))), atol=0, rtol=0)
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        open_model(str(tmp_path))
    for weight_map in ({"a": "../model.safetensors"}, {"a": 3}, []):
        edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
        with pytest.raises(ModelError, match="files in its own folder"):
            open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM is not .* Qwen3ForCausalLM"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"model_type": "gemma2"}, "gemma2 is not .* Gemma3ForCausalLM"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not .* llama3, yarn, longrope"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"hidden_act": "relu"}, "'hidden_act' = 'relu' is not .* silu"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, "AWQ.* original repository .* --dtype"),
        ("qwen2", {"quantization_config": {"quant_method": "gptq"}}, "GPTQ.* original repository .* --dtype"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "FP8.* original repository .* --dtype"),
        ("qwen3", {"quantization": {"bits": 4}}, "original repository"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types.*linear_attention"),
        ("phi-3.5", {"head_dim": 12}, "short_factor.* list of 6"),
        ("gemma 3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(case, changes, message):
    with pytest.raises(ModelError, match=message):
        hub_spec(published_config(case) | changes)


@pytest.mark.parametrize("case", CASES)
def test_no_value_in_a_configuration_gives_anything_but_a_model_or_a_clear_error(case):
    def places(config):
        for key, value in config.items():
            yield config, key
            yield from places(value) if isinstance(value, dict) else ()

    for config in (json.dumps(published_config(case)), (saved(case)[1] / "config.json").read_text()):
        config = json.loads(config)
        for holder, key in list(places(config)):
            sound = holder[key]
            for holder[key] in (None, 0, 1, -1, 0.5, "x", [], [[]], {"x": 1}, True):
                try:
                    assert hub_spec(config).tiers
                except ModelError as error:
                    assert len(str(error)) < 500
            holder[key] = sound


def test_smollm2_has_transformers_log_probabilities():
    try:
        model = open_model(SMOLLM)
    except ModelError as error:
        if not str(error).startswith("Cannot download"):
            raise
        pytest.skip(str(error))
    vocabulary = model.vocabulary
    assert (vocabulary.eos_token, vocabulary.eos_ids) == ("<|im_end|>", (2,))
    assert "<|im_start|>assistant" in vocabulary.chat_template
    ids = vocabulary.tokenizer.encode("The tide is caused by the pull of the Moon, and twice a day it " * 3).ids
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    expected = reference(torch.tensor([ids])).logits[0]
    for backend in BACKENDS:
        (logits,) = served_logits(model, ids, backend).values()
        torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1), atol=1e-3, rtol=0)
