"""Tiny models of every architecture, built by transformers from configurations in the published spelling."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tierserve.model.synthetic import stand_in_vocabulary

VOCAB_SIZE, ORIGINAL_CONTEXT = 101, 40
COMMON = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 160, "pad_token_id": 0, "bos_token_id": 0}
COMMON |= {"eos_token_id": 0}


def shape(layers, width, ffn_width, heads, kv_heads, **more):
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return COMMON | dict(zip(names, (layers, width, ffn_width, heads, kv_heads), strict=True)) | more


def factors(pairs):
    return {"short_factor": [1 + n / 9 for n in range(pairs)], "long_factor": [1.5 + n for n in range(pairs)]}


ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
YARN = {"type": "yarn", "factor": 4.0} | ORIGINAL
LINEAR = {"rope_type": "linear", "factor": 8.0}
FINE_YARN = YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "mscale": 1.5, "mscale_all_dim": 0.5}
SLIDING = {"use_sliding_window": True, "sliding_window": 21}
MIXED = ["full_attention", "sliding_attention", "sliding_attention"]
GEMMA = shape(4, 36, 50, 3, 1, head_dim=20, sliding_window=17, sliding_window_pattern=3, query_pre_attn_scalar=7)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 8, "patch_size": 4}

CASES = {
    "llama": ("llama", shape(2, 48, 80, 6, None)),
    "llama, tied": ("llama", shape(2, 48, 80, 6, 1, head_dim=16, tie_word_embeddings=True, rms_norm_eps=0.01)),
    "llama 3.1": ("llama", shape(2, 66, 71, 3, 1, rope_theta=500.0, rope_scaling=LLAMA3)),
    "llama, biased": ("llama", shape(2, 40, 37, 4, 2, attention_bias=True, mlp_bias=True, rope_scaling=LINEAR)),
    "qwen2": ("qwen2", shape(2, 70, 45, 7, 1, rope_theta=1e6, sliding_window=9, max_window_layers=0)),
    "qwen2, yarn": ("qwen2", shape(3, 72, 33, 4, 2, rope_scaling=YARN, max_window_layers=1, **SLIDING)),
    "qwen3": ("qwen3", shape(2, 30, 59, 6, 3, head_dim=34, tie_word_embeddings=True)),
    "qwen3, yarn": ("qwen3", shape(2, 44, 21, 2, 2, head_dim=18, rope_scaling=FINE_YARN, attention_bias=True)),
    "mistral": ("mistral", shape(2, 60, 43, 6, 2, sliding_window=19)),
    "mistral, no window": ("mistral", shape(2, 50, 43, 4, 1, head_dim=6, sliding_window=None)),
    "mistral, mixed": ("mistral", shape(3, 24, 43, 2, 1, head_dim=12, sliding_window=1, layer_types=MIXED)),
    "phi-3": ("phi3", shape(2, 42, 27, 3, 3, sliding_window=33)),
    "phi-3.5": ("phi3", shape(2, 40, 27, 2, 2, rope_scaling={"type": "longrope", **factors(10)}, **ORIGINAL)),
    "phi-4-mini": (
        "phi3",
        shape(2, 144, 35, 6, 2, partial_rotary_factor=0.75, tie_word_embeddings=True, **ORIGINAL)
        | {"rope_scaling": {"type": "longrope", **factors(9)}, "sliding_window": 262_144},
    ),
    "smollm3": ("smollm3", shape(4, 40, 29, 4, 2)),
    "smollm3, yarn": ("smollm3", shape(3, 54, 29, 3, 1, no_rope_layers=[0, 1, 0], rope_scaling=YARN, **SLIDING)),
    "gemma 3": ("gemma3_text", GEMMA),
    "gemma 3, wide heads": ("gemma3_text", shape(3, 20, 31, 4, 2, head_dim=72, layer_types=MIXED, sliding_window=32)),
    "gemma 3, multimodal": (
        "gemma3",
        {
            "text_config": GEMMA | {"rope_scaling": LINEAR, "rope_theta": 900.0, "rope_local_base_freq": 30.0},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "architectures": ["Gemma3ForConditionalGeneration"],
        },
    ),
}
# Between them these have every operation and setting that a back end must know.
EVERY_FEATURE = ["llama, biased", "qwen2, yarn", "phi-4-mini", "smollm3, yarn", "gemma 3"]

_scratch = TemporaryDirectory()


def published_config(case):
    kind, config = CASES[case]
    return {"model_type": kind} | config


@cache
def saved(case):
    """transformers' model, with every gain and bias far from its initial value, and the folder that it saved."""
    folder = Path(_scratch.name, case)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(published_config(case)))
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval().requires_grad_(False)
    for name, weight in reference.named_parameters():
        if weight.dim() == 1:
            weight.normal_(0 if "bias" in name or "gemma" in case else 1, 0.25)
        else:
            weight.normal_(0, 1.2 / weight.shape[1] ** 0.5)
    reference.save_pretrained(folder)
    stand_in_vocabulary(VOCAB_SIZE).tokenizer.save(str(folder / "tokenizer.json"))
    return reference, folder


def reference_logits(case, ids):
    return saved(case)[0](torch.tensor([ids])).logits[0]
