import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.contract import GOLDEN
from tests.gpu.devices import DEVICE
from tierserve.backends.base import Setup
from tierserve.backends.choose import build_backends
from tierserve.cli.main import main
from tierserve.errors import ModelError
from tierserve.model.ladder import Ladder, Rung
from tierserve.model.source import open_model

pytestmark = pytest.mark.timeout(120)
LLAMA = {"model_type": "llama", "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}


def sharded_llama(folder):
    shapes = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"} | {"mlp.down_proj": (32, 48)}
    shapes |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32)}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    layer = {f"model.layers.0.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    shards = {
        "1.safetensors": layer,
        "2.safetensors": {"model.embed_tokens.weight": torch.ones(272, 32), "model.norm.weight": torch.ones(32)},
    }
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(LLAMA))
    shutil.copy(GOLDEN / "shell/tokenizer.json", folder)


def copy(case, folder):
    if case == "sharded llama":
        sharded_llama(folder)
    else:
        shutil.copytree(GOLDEN / case, folder, ignore=shutil.ignore_patterns("train*", "exp*"), dirs_exist_ok=True)
    return {file: load_file(file) for file in folder.glob("*.safetensors")}


def spoil(file, tensors, name, value=torch.nan, dtype=torch.float32):
    tensor = tensors[name].to(dtype, copy=True)
    tensor.view(-1)[tensor.numel() * 2 // 3] = value
    save_file(tensors | {name: tensor}, file)


def load(folder, backend="native", dtype="float32"):
    model = open_model(str(folder))
    setup = Setup(torch.device(DEVICE if backend == "triton" else "cpu"), dtype, 1, 64, 32, 8, 272)
    return build_backends(Ladder.of([Rung(model, dtype)]), setup, backend)


@pytest.mark.parametrize("case", ["shell", "fully_elastic", "matformer_hub", "sharded llama"])
def test_any_tensor_of_any_format_is_named(tmp_path, case):
    for file, tensors in copy(case, tmp_path).items():
        for name in [name for name in tensors if not name.startswith(("blocks.1", "layers.1"))]:
            spoil(file, tensors, name)
            with pytest.raises(ModelError, match=f"{file.name} has NaN or infinity in the tensor {name}:"):
                load(tmp_path)
        save_file(tensors, file)
    load(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_every_stored_type_is_checked(tmp_path, stored, value):
    file = tmp_path / "1.safetensors"
    name = "model.layers.0.self_attn.k_proj.weight"
    spoil(file, copy("sharded llama", tmp_path)[file], name, torch.tensor(value, dtype=torch.float64), stored)
    with pytest.raises(ModelError, match=name):
        load(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("backend", ["native", "torch", "triton"])
def test_every_back_end_refuses_at_every_precision(tmp_path, backend, dtype):
    file, name = tmp_path / "1.safetensors", "model.layers.0.mlp.up_proj.weight"
    spoil(file, copy("sharded llama", tmp_path)[file], name)
    with pytest.raises(ModelError, match=name):
        load(tmp_path, backend, dtype)


def test_a_command_says_so_in_one_line(tmp_path, capsys):
    file = tmp_path / "2.safetensors"
    spoil(file, copy("sharded llama", tmp_path)[file], "model.norm.weight")
    assert main(["generate", str(tmp_path)]) == 1
    assert capsys.readouterr().err.startswith(f"tierserve: {file} has NaN or infinity in the tensor model.norm.weight")
