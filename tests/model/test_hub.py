"""The real Hugging Face client against a hub of our own on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from safetensors.torch import load, save

from tests.backends.contract import GOLDEN
from tests.folders import qwen_without_tokenizer_json
from tests.hub_handler import HubHandler
from tests.ladders import write_llama
from tests.model.support import SMALL
from tierserve.errors import ModelError
from tierserve.model.config import parse_spec
from tierserve.model.formats.export import write_model
from tierserve.model.rungs import open_ladder, outline_ladder
from tierserve.model.source import PAPER_TOKENIZER, open_model, open_vocabulary
from tierserve.model.synthetic import random_model, stand_in_vocabulary

COMMIT, NEXT_COMMIT = "c0ffee" * 6 + "0123", "decade" * 6 + "4567"
LLAMA = {"layers": 1, "width": 32, "heads": 2, "kv_heads": 1, "head_dim": 16}


class Handler(HubHandler):
    def do_HEAD(self):
        listing = self.path.startswith("/api/models/")
        owner, name, _, revision, file = [*self.path.removeprefix("/api/models")[1:].split("/", 4), "", "", ""][:5]
        files, commit = self.server.repos.get(f"{owner}/{name}"), self.server.commit
        if files is None or files == "gated":
            return self.answer(403 if files else 404, {"X-Error-Code": "GatedRepo" if files else "RepoNotFound"})
        if files == "down":
            return self.answer(503, {})
        if revision not in ("", "main", "v1", commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            info = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, {}, json.dumps(info | {"cardData": self.server.card}).encode())
        if revision != commit:
            commit = self.server.pushed or commit
        if span := self.headers["Range"]:
            if not self.server.ranges:
                return self.answer(400, {})
            start, stop = map(int, span.removeprefix("bytes=").split("-"))
            return self.answer(206, {}, files[file][start : stop + 1])
        if self.command == "GET":
            if len(self.server.sent) == self.server.cut_after:
                return self.answer(400, {})
            self.server.sent.append(file)
        etag = hashlib.sha256(files[file]).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.sent, server.commit, server.card, server.cut_after = {}, [], COMMIT, {}, None
        server.ranges, server.pushed = True, None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("case", "config"), [("shell", "model.json"), ("matformer_hub", "config.json")])
def test_only_what_is_needed_is_downloaded_and_only_once(hub, case, config):
    hub.repos["lab/net"] = files_of(GOLDEN / case) | {"pytorch_model.bin": b"pickle", "modeling.py": b"code"}
    model = open_model("lab/net", revision="v1")
    assert (model.name, model.revision, model.spec) == ("lab/net", COMMIT, open_model(str(GOLDEN / case)).spec)
    open_model("lab/net", revision="v1")
    assert sorted(hub.sent) == sorted([config, "model.safetensors", "tokenizer.json"])


@pytest.mark.parametrize("pushed", [None, NEXT_COMMIT], ids=["still", "moved after the listing"])
@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
def test_a_cached_model_opens_when_the_hub_is_down_or_not_to_be_asked(hub, monkeypatch, revision, pushed):
    hub.repos["lab/net"], hub.pushed = files_of(GOLDEN / "shell"), pushed
    open_model("lab/net", revision=revision)
    hub.repos["lab/net"] = "down"
    assert open_model("lab/net", revision=revision).revision == COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("lab/net", revision=revision).revision == COMMIT


def test_shards_are_found_through_their_index(hub):
    files = files_of(GOLDEN / "standalone")
    files["part-1.safetensors"] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"embed.weight": "part-1.safetensors"}}).encode()
    hub.repos["lab/net"] = files
    assert open_model("lab/net").weights["embed.weight"].shape == (272, 96)


@pytest.mark.parametrize(
    ("case", "repo"), [("shell", "lab/net"), ("matformer_hub", "lab/matformer"), (None, "lab/net")]
)
def test_an_outline_has_the_spec_and_downloads_no_weights(hub, tmp_path, case, repo):
    folder = GOLDEN / case if case else write_llama(tmp_path / "llama", **LLAMA)
    hub.repos[repo] = files_of(folder)
    assert outline_ladder([repo]).top.spec == open_model(str(folder)).spec
    assert "model.safetensors" not in hub.sent


def test_a_ladder_downloads_each_model_once_and_takes_the_revision_beside_a_folder(hub, tmp_path):
    hub.repos["lab/large"] = files_of(write_llama(tmp_path / "large", **LLAMA | {"layers": 2}))
    small = write_llama(tmp_path / "small", **LLAMA)
    ladder = open_ladder(["lab/large", str(small), "lab/large:int8"], revision="v1")
    assert [rung.model.revision for rung in ladder.rungs] == ["", COMMIT, COMMIT]
    assert all(rung.model.weights["embed.weight"].shape == (272, 32) for rung in ladder.rungs)
    assert hub.sent.count("model.safetensors") == 1
    with pytest.raises(ModelError, match="the same rung"):
        open_ladder(["lab/large", ladder.rungs[-1].origin])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("lab/net:bfloat16", "the same rung"),
        ("lab/net:int2", "Unknown DTYPE"),
        ("lab/shell", "is a supernet"),
        ("random:standalone-proxy", "disagree"),
    ],
)
def test_a_ladder_is_refused_before_any_weights_are_fetched(hub, tmp_path, other, message):
    hub.repos["lab/net"] = files_of(write_llama(tmp_path / "net", **LLAMA))
    hub.repos["lab/shell"] = files_of(GOLDEN / "shell")
    with pytest.raises(ModelError, match=message):
        open_ladder(["lab/net", other])
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize("repo", ["lab/net", "lab/Net-Elastic-12B"])
def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, repo):
    hub.repos[repo] = files_of(GOLDEN / "shell") | {"config.json": b'{"architectures": ["GPT2LMHeadModel"]}'}
    del hub.repos[repo]["model.json"], hub.repos[repo]["tokenizer.json"]
    with pytest.raises(ModelError, match=f"{repo}: The architecture GPT2LMHeadModel"):
        open_model(repo)
    assert hub.sent == ["config.json"]


def test_the_released_layout_opens_from_a_mirror_that_gives_only_whole_files(hub):
    hub.repos["lab/matformer"], hub.ranges = files_of(GOLDEN / "matformer_hub"), False
    with pytest.raises(ModelError, match="Cannot download"):
        outline_ladder(["lab/matformer"])
    assert open_model("lab/matformer").spec == open_model(str(GOLDEN / "matformer_hub")).spec


@pytest.mark.parametrize(
    ("files", "revision", "message"),
    [
        (None, None, "neither a folder nor a Hugging Face model"),
        ("down", None, "Cannot download lab/net"),
        ("gated", None, "accept its terms"),
        ({}, "v2", "no revision 'v2'"),
        ({}, None, "no model.json or config.json"),
        ({"model.json": b"{}", "pytorch_model.bin": b"pickle"}, None, "no model.safetensors"),
    ],
)
def test_each_fault_of_the_hub_has_its_own_message(hub, files, revision, message):
    hub.repos["lab/net"] = files
    with pytest.raises(ModelError, match=message):
        open_model("lab/net", revision=revision)


def test_the_papers_vocabulary_gets_gpt_neox_unless_a_tokenizer_is_given(hub, tmp_path):
    write_model(random_model(parse_spec(SMALL | {"vocab_size": 50432, "supported": [1]})), tmp_path / "paper")
    hub.repos["lab/tokenizer"] = {"tokenizer.json": (tmp_path / "paper/tokenizer.json").read_bytes()}
    (tmp_path / "paper/tokenizer.json").unlink()
    with pytest.raises(ModelError, match="needs GPT-NeoX's or a --tokenizer"):
        open_model(str(tmp_path / "paper"))
    hub.repos[PAPER_TOKENIZER] = files_of(GOLDEN / "matformer_hub")
    assert open_model(str(tmp_path / "paper")).vocabulary.size == 257
    assert open_model(str(tmp_path / "paper"), tokenizer="lab/tokenizer").vocabulary.size == 50432
    assert set(hub.sent) == {"config.json", "tokenizer.json"}


def version(folder, seed):
    """A sharded model in which every file that we fetch, but the tokenizer, differs from seed to seed."""
    files = files_of(write_llama(folder / str(seed), **LLAMA, seed=seed))
    weights = load(files.pop("model.safetensors"))
    shards = {name: f"{seed}-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        files[shard] = save({name: tensor for name, tensor in weights.items() if shards[name] == shard})
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    files["config.json"] += b" " * seed
    return files | {"chat_template.jinja": b"%d" % seed, "additional_chat_templates/tool_use.jinja": b"t%d" % seed}


def opened(sources, revision=None):
    model = open_ladder(sources, revision=revision).top
    assert model.weights["embed.weight"].shape == (272, 32)
    return model.revision, model.vocabulary.chat_template, model.vocabulary.tool_template


@pytest.mark.parametrize(("sources", "revision"), [(["lab/net"], None), (["lab/net", "lab/net:int8"], "v1")])
def test_an_update_that_is_cut_off_at_any_file_leaves_the_last_whole_copy(
    hub, tmp_path, monkeypatch, sources, revision
):
    hub.repos["lab/net"] = version(tmp_path, 1)
    opened(sources, revision)
    shutil.rmtree(tmp_path / "cache/models--lab--net/tierserve")  # as an earlier release left the cache
    hub.commit, update = NEXT_COMMIT, version(tmp_path, 2)
    for fetched in (0, 1, 1, 1, 1, 1):  # each try gets one file further
        hub.repos["lab/net"], hub.cut_after = update, len(hub.sent) + fetched
        with pytest.raises(ModelError, match="Cannot download lab/net"):
            opened(sources, revision)
        hub.repos["lab/net"] = "down"
        assert opened(sources, revision) == (COMMIT, "1", "t1")
    hub.repos["lab/net"], hub.cut_after = update, None
    opened(sources, revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(sources, revision) == (NEXT_COMMIT, "2", "t2")
    assert not scan_cache_dir(tmp_path / "cache").warnings


@pytest.mark.parametrize("sources", [["lab/net"], ["lab/net", "lab/net:int8"]])
@pytest.mark.parametrize(
    ("left_out", "commit"), [("2-1.safetensors", COMMIT), ("chat_template.jinja", COMMIT), ("", NEXT_COMMIT)]
)
def test_another_programs_update_counts_only_when_it_is_whole(hub, tmp_path, monkeypatch, sources, left_out, commit):
    hub.repos["lab/net"] = version(tmp_path, 1)
    opened(sources)
    hub.commit, hub.repos["lab/net"] = NEXT_COMMIT, version(tmp_path, 2)
    for name in hub.repos["lab/net"].keys() - {left_out}:
        hf_hub_download("lab/net", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(sources)[0] == commit


def test_a_look_at_a_newer_commit_leaves_the_last_whole_copy(hub, tmp_path, caplog):
    hub.repos["lab/net"] = version(tmp_path, 1)
    opened(["lab/net"])
    hub.commit, hub.repos["lab/net"] = NEXT_COMMIT, version(tmp_path, 2)
    outline_ladder(["lab/net"])
    assert open_vocabulary("lab/net").chat_template == "2"
    hub.repos["lab/net"] = "down"
    assert opened(["lab/net"]) == (COMMIT, "1", "t1")
    assert f"cached commit {COMMIT[:12]}" in caplog.text


def test_a_first_download_that_was_cut_off_says_so_offline(hub, tmp_path):
    hub.repos["lab/net"] = version(tmp_path, 1)
    outline_ladder(["lab/net"])
    hub.repos["lab/net"] = "down"
    with pytest.raises(ModelError, match=r"The cache has no 1-0\.safetensors"):
        open_model("lab/net")


@pytest.mark.parametrize("beside", [{}, {"config.json": b'{"model_type": "llama"}'}])
@pytest.mark.parametrize("opener", [open_model, open_vocabulary, lambda repo: outline_ladder([repo])])
def test_a_gguf_repository_is_sent_to_its_original(hub, beside, opener):
    hub.repos["lab/net"], hub.card = beside | {"Q4/net.gguf": b"GGUF"}, {"base_model": ["lab/first"]}
    with pytest.raises(ModelError, match=r"GGUF format.* the original repository, lab/first, with --dtype int8"):
        opener("lab/net")
    assert not hub.sent


def test_a_gguf_file_beside_safetensors_is_left_alone(hub):
    hub.repos["lab/net-GGUF"] = files_of(GOLDEN / "shell") | {"net.gguf": b"GGUF"}
    assert open_model("lab/net-GGUF").revision == COMMIT
    assert "net.gguf" not in hub.sent


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"tokenizer.json": b"{"}, "Cannot read a tokenizer"),
        ({"tokenizer.json": stand_in_vocabulary(300).tokenizer.to_str().encode()}, "300 ids"),
        ({"generation_config.json": b"{"}, "not valid JSON"),
    ],
)
def test_a_fault_in_the_small_files_is_found_before_the_weights_are_fetched(hub, tmp_path, changes, message):
    files = files_of(write_llama(tmp_path / "net", **LLAMA)) | changes
    hub.repos["lab/net"] = {name: content for name, content in files.items() if content}
    with pytest.raises(ModelError, match=message):
        open_ladder(["lab/net"])
    assert "model.safetensors" not in hub.sent


def test_a_tokenizer_in_its_older_files_is_fetched(hub, tmp_path):
    hub.repos["lab/words"] = files_of(qwen_without_tokenizer_json(tmp_path / "words"))
    assert open_vocabulary("lab/words").eos_token == "<|im_end|>"
