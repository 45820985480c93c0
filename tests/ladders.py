"""Tiny sibling models for ladders, written with no download."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from tierserve.model.architectures import find_adapter

TOKENIZER = Path(__file__).parent / "golden/shell/tokenizer.json"  # ids below 256 are bytes, and 256 ends a text
CONTEXT = 512


def write_llama(folder, *, layers, width, heads, kv_heads, head_dim, vocab_size=272, seed=0) -> Path:
    """A Llama as transformers saves it. Every product has a variance near one, so greedy text does not loop at once."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
    }
    generator = torch.Generator().manual_seed(seed)
    adapter, weights = find_adapter(config), {}
    for stored in adapter.sources(adapter.spec(config)).values():
        for name, shape in stored.items():
            noise = torch.randn(shape, generator=generator)
            if len(shape) == 1:
                weights[name] = 1 + noise / 4
            else:
                weights[name] = noise if "embed_tokens" in name else 1.5 * noise / shape[1] ** 0.5
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copyfile(TOKENIZER, folder / "tokenizer.json")
    return folder


def write_siblings(folder) -> list[Path]:
    """Three sizes, smallest first, that differ in depth, in KV shape and in the padding of their tables."""
    return [
        write_llama(folder / "small", layers=2, width=32, heads=2, kv_heads=1, head_dim=16, vocab_size=264, seed=1),
        write_llama(folder / "middle", layers=3, width=96, heads=3, kv_heads=3, head_dim=32, vocab_size=288, seed=2),
        write_llama(folder / "large", layers=5, width=256, heads=8, kv_heads=2, head_dim=32, seed=3),
    ]
