from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.model.support import BACKENDS, IDS, edit_json, served_logits
from tierserve.errors import ModelError
from tierserve.model.export import write_model
from tierserve.model.extract import extract
from tierserve.model.layout import tier_parameters
from tierserve.model.llama import llama_spec
from tierserve.model.source import open_model
from tierserve.model.synthetic import stand_in_vocabulary

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 64, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 6}


def save_llama(folder, shard_size="1GB", **settings):
    torch.manual_seed(0)
    reference = LlamaForCausalLM(LlamaConfig(**SIZES, **settings)).requires_grad_(False)
    for weight in reference.parameters():
        weight.normal_(*((1, 0.25) if weight.dim() == 1 else (0, 0.15)))
    reference.save_pretrained(folder, max_shard_size=shard_size)
    stand_in_vocabulary(64).tokenizer.save(str(folder / "tokenizer.json"))
    return reference


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_key_value_heads": 2, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 16, "rms_norm_eps": 0.01},
        {"num_key_value_heads": 3, "rope_theta": 50.0, "shard_size": "20KB"},
    ],
    ids=str,
)
def test_a_llama_and_its_extract_match_transformers(settings, tmp_path):
    reference = save_llama(tmp_path, **settings)
    model = open_model(str(tmp_path))
    (tier,) = model.spec.tiers
    assert tier_parameters(model.spec, tier) == reference.num_parameters()
    write_model(extract(model, tier), tmp_path / "extract")
    expected = {tier.name: reference(torch.tensor([IDS])).logits[0]}
    for opened, backend in product((model, open_model(str(tmp_path / "extract"))), BACKENDS):
        torch.testing.assert_close(served_logits(opened, backend=backend), expected, atol=1e-4, rtol=0)


def test_a_stored_head_is_used_even_if_the_configuration_ties_it(tmp_path):
    reference = save_llama(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert torch.equal(open_model(str(tmp_path)).weights["readout.weight"], reference.lm_head.weight)


def test_a_missing_shard_and_one_outside_the_folder_are_refused(tmp_path):
    save_llama(tmp_path, shard_size="20KB")
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        open_model(str(tmp_path))
    for weight_map in ({"a": "../model.safetensors"}, {"a": 3}, []):
        edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
        with pytest.raises(ModelError, match="files in its own folder"):
            open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "mistral"}, "mistral"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(changes, name):
    with pytest.raises(ModelError, match=name):
        llama_spec({"model_type": "llama"} | SIZES | changes)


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
