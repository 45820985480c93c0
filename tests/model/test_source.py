"""Folders as people have them, sound and otherwise."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.contract import GOLDEN
from tests.model.support import copy_golden, edit_json
from tierserve.errors import ModelError
from tierserve.model.formats.export import write_model
from tierserve.model.source import open_model


@pytest.fixture
def folder(tmp_path):
    return copy_golden("shell_uneven", tmp_path)


def edit_weights(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def refusal(source, **options):
    with pytest.raises(ModelError) as caught:
        open_model(str(source), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_we_and_the_safetensors_library_read_each_others_files(folder, tmp_path, dtype):
    tensors = {name: tensor.to(dtype, copy=True) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model = open_model(str(folder))
    torch.testing.assert_close(dict(model.weights), tensors, atol=0, rtol=0)
    write_model(model, tmp_path / "out", dtype)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), tensors, atol=0, rtol=0)


def test_a_failed_write_leaves_the_old_checkpoint_whole(folder):
    before, model = {path: path.read_bytes() for path in folder.iterdir()}, open_model(str(folder))
    with pytest.raises(ModelError, match="Cannot write alpha"):
        write_model(replace(model, weights={**model.weights, "alpha": torch.ones(9)}), folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_opening_a_model_does_not_import_torch_or_the_hub_client():
    script = """
import sys
from tierserve.model.source import open_model
for source in sys.argv[1:]:
    open_model(source)
assert not {"torch", "huggingface_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, GOLDEN / "matformer_hub", "random:shell-119m-285m"], check=True)


@pytest.mark.parametrize("name", ["model.json", "tokenizer.json"])
def test_a_byte_order_mark_and_crlf_change_nothing(folder, name):
    clean = open_model(str(folder))
    (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    model = open_model(str(folder))
    assert (model.spec, model.vocabulary.size) == (clean.spec, clean.vocabulary.size)


@pytest.mark.parametrize("name", ["model.json", "model.safetensors", "tokenizer.json"])
def test_a_file_that_is_missing_or_cut_anywhere_is_named(folder, name):
    whole = (folder / name).read_bytes()
    for length in (0, 3, 60, len(whole) // 2, len(whole) - 2):
        (folder / name).write_bytes(whole[:length])
        assert name in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_git_lfs_pointer_is_refused(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "download or copy it again" in refusal(folder)


def test_a_file_that_shrinks_or_goes_after_opening_is_named(folder):
    model = open_model(str(folder))
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="cut short"):
        model.weights["embed.weight"]
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="Cannot read"):
        model.weights["embed.weight"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alpha": None}, "alpha is missing"),
        ({"alpha": torch.ones(2)}, "alpha is [2] but should be [3]"),
        ({"alpha": torch.ones(3, dtype=torch.int8)}, "holds alpha as I8"),
        ({"blocks.0.attn.bias": torch.ones(2)}, "'blocks.0.attn.bias' has no place"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_weights(folder, changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_width": 64}, "embed.weight is [272, 128] but should be [272, 256], the first of"),
        ({"n_layers": 3}, "blocks.2.attn_norm.weight is missing"),
        ({"n_layers": 10**9}, "'n_layers'"),
        ({"norm": "batch"}, "model.json: The model key 'norm'"),
    ],
)
def test_a_configuration_of_another_model_is_refused(folder, changes, message):
    edit_json(folder / "model.json", **changes)
    assert message in refusal(folder)


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors only" in refusal(folder)


def test_a_wrong_source_says_what_would_do(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert "There is no folder" in refusal("absent")
    assert "There is no folder" in refusal(f"{folder.name}/absent")  # shaped like a hub id
    assert "give the folder" in refusal(folder / "model.safetensors")
    assert "shell-375m-906m" in refusal("random:shell")
    assert "--revision" in refusal(folder, revision="main")


def test_a_model_is_named_after_its_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert open_model(".").name == "shell_uneven"
