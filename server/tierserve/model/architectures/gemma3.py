"""Gemma 3's text model, alone or inside a multimodal checkpoint.

Local and global layers each have their own rotary settings. A norm follows each branch. All norms store gain - 1.
"""

import re
from typing import Any

from tierserve.model.config import COUNT, POSITIVE
from tierserve.model.formats.adapter import GLOBAL, LOCAL, Adapter, Config, activation, biases, setting, windows
from tierserve.model.formats.rope_settings import OBJECT, rotation


def _settings(config: Config) -> dict[str, Any]:
    sizes = windows(config, lambda layer: (layer + 1) % setting(config, "sliding_window_pattern", COUNT))
    new = setting(config, "rope_parameters", OBJECT) if config.get("rope_parameters") else {}
    local_settings = {
        "rope_theta": config["rope_local_base_freq"],
        "rope_scaling": new.get(LOCAL),
        "rope_parameters": None,
    }
    global_settings = {"rope_scaling": config.get("rope_scaling") or new.get(GLOBAL), "rope_parameters": None}
    local, keys = rotation({**config, **local_settings}), rotation({**config, **global_settings})
    return keys | {
        "rotaries": [(local if size else keys)["rotaries"][0] for size in sizes],
        "windows": sizes,
        "biases": biases(config),
        "activation": activation(config, "hidden_activation"),
        "head_norms": True,
        "branch_norms": True,
        "gain_offset": 1.0,
        "embedding_scale": config["hidden_size"] ** 0.5,
        "attention_scale": setting(config, "query_pre_attn_scalar", POSITIVE) ** -0.5,
    }


def _text_config(config: Config) -> Config:
    return setting(config, "text_config", OBJECT) if "text_config" in config else config


def _text_name(name: str) -> str | None:
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
        return None
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


ADAPTERS = [
    Adapter(
        name="gemma3_text",
        classes=("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        defaults={  # the multimodal checkpoints leave many out
            "vocab_size": 262_208,
            "num_hidden_layers": 26,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "tie_word_embeddings": True,
        },
        fixed={"attn_logit_softcapping": None, "final_logit_softcapping": None, "use_bidirectional_attention": False},
        settings=_settings,
        layer_names={
            "attn_branch_norm": ("post_attention_layernorm",),
            "ffn_norm": ("pre_feedforward_layernorm",),
            "ffn_branch_norm": ("post_feedforward_layernorm",),
        },
        text_config=_text_config,
        text_name=_text_name,
    )
]
