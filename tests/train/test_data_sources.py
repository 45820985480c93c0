"""Folders, patterns, hub data sets and mixes."""

import hashlib
import json
import threading
from collections import Counter
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from tests.hub_handler import HubHandler
from tests.train.data_files import BYTES, arrow, parquet
from tests.train.training import GOLDEN, assert_same_weights, command, refusal, stories, write_jsonl
from tierserve.errors import TierserveError
from tierserve_train.data.batches import Batches
from tierserve_train.data.inputs import Inputs
from tierserve_train.data.mixture import mixture
from tierserve_train.data.reader import DocumentReader
from tierserve_train.data.sources import expand
from tierserve_train.data.text_corpus import TextCorpus


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def write(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(source, split="train"):
    """The texts, and what the user was told."""
    told = []
    paths = expand([Path(source)], split, told.append)
    return [piece.text for path in paths for _, piece in DocumentReader().read(path) if piece.text], " ".join(told)


def test_a_tree_gives_its_data_in_order_and_names_the_rest():
    write({"t/b/deep/c.md": "c", "t/a.csv": "text\na", "t/corpus.json": '["d"]', "t/b/b [1].TXT": "b"})
    write({"t/README.md": "x", "t/logo.png": "x", "t/.git/a.txt": "x", "t/._a.csv": "x"})
    write({"t/run/run.json": "{}", "t/run/metrics.jsonl": "{}"})
    Path("t/b/up").symlink_to("..")
    texts, told = read("t")
    assert texts == ["a", "b", "c", "d"]
    assert "Left out 3 of the entries in t as not data, such as README.md, logo.png, run" in told
    assert read("t/b/b [1].TXT")[0] == ["b"]


def test_a_pattern_takes_any_file_once():
    write({"code/a.py": "a", "code/lib/b.py": "b", "code/lib/c.txt": "c"})
    assert read("code/**/*.py")[0] == ["a", "b"]
    assert read("code/**")[0] == ["a", "b", "c"]


def test_a_folder_that_names_its_splits_keeps_them_apart():
    write({"d/train-0.txt": "a", "d/train-1.txt": "b", "d/test/x.txt": "t", "d/wiki.valid.raw": "v"})
    assert read("d") == (["a", "b"], "Reading the split 'train' of d, which has test, train, validation.")
    assert read("d", "validation")[0] == ["v"]
    write({"d/a story.txt": "s"})  # so these are stories, of which two are about trains
    assert read("d")[0] == ["s", "t", "a", "b", "v"]


def test_a_saved_data_set_gives_the_files_that_it_lists():
    for split in ("train", "test", "unsupervised"):
        state = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
        write({f"d/{split}/state.json": state, f"d/{split}/dataset_info.json": "{}"})
        write({f"d/{split}/data-00000-of-00001.arrow": arrow(text=[split]), f"d/{split}/cache-1.arrow": arrow(x=[1])})
    write({"d/dataset_dict.json": '{"splits": ["train", "test", "unsupervised"]}'})
    assert [read("d")[0], read("d", "validation")[0], read("d/unsupervised")[0]] == [
        ["train"],
        ["test"],
        ["unsupervised"],
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("code", r"holds no file that ends in .*'code/\*\*/\*.py'"),
        ("code/*.txt", "No file matches"),
        ("code/missing", "There is no file code/missing: check the path"),
        ("mistyped/train.jsonl.gz", "There is no file mistyped/train.jsonl.gz: check the path"),
        ("held", "has the splits validation, test: name"),
    ],
)
def test_what_holds_no_data_is_refused(source, message):
    write({"code/a.py": "a", "held/dev.txt": "a", "held/test.txt": "b"})
    with pytest.raises(TierserveError, match=message):
        read(source)


def test_a_run_inside_its_data_resumes(run):
    write_jsonl(Path("a.jsonl"), stories())
    for steps in (8, 10):
        command(*run, "--data", ".", "--out", "run", "--steps", steps)
    assert Path("run/checkpoints").is_dir()


COMMIT = "c0ffee" * 6 + "0123"


class Handler(HubHandler):
    def do_HEAD(self):
        path = unquote(self.path).removeprefix("/api").removeprefix("/datasets/")
        owner, name, _, revision, file = [*path.split("/", 4), "", "", ""][:5]
        if (owner, name) != ("lab", "tales"):
            gated = name == "gated"
            return self.answer(403 if gated else 404, {"X-Error-Code": "GatedRepo" if gated else "RepoNotFound"})
        if revision not in ("", "v1", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            siblings, card = [{"rfilename": each} for each in self.server.files], {"configs": self.server.configs}
            info = {"id": "lab/tales", "sha": COMMIT, "siblings": siblings, "cardData": card}
            return self.answer(200, {}, json.dumps(info).encode())
        if file == self.server.broken:
            return self.answer(400, {})
        content = self.server.files[file]
        self.server.sent += [file] * (self.command == "GET")
        return self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}, content)


@pytest.fixture
def hub(here, monkeypatch):
    """A hub of our own on loopback, with the data set lab/tales."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        names = ["en/train-0", "en/train-1", "en/validation-0", "de/train-0"]
        server.files = {f"{name}.parquet": parquet(text=[name]) for name in names}
        server.files |= {"README.md": b"card", "tales.py": b"script", ".gitattributes": b"*"}
        splits = {"train": "train-*", "validation": ["validation-*"]}
        english = [{"split": split, "path": path} for split, path in splits.items()]
        server.configs = [
            {"config_name": "english", "data_dir": "en", "data_files": english},
            {"config_name": "german", "data_files": "de/*"},
        ]
        server.sent, server.broken, url = [], None, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "split", "texts"),
    [
        ("lab/tales:english", "train", ["en/train-0", "en/train-1"]),
        ("lab/tales:english", "validation", ["en/validation-0"]),
        ("lab/tales@v1:english:validation", "train", ["en/validation-0"]),
        ("lab/tales:german", "train", ["de/train-0"]),
        ("hf://datasets/lab/tales/*/train-0.*", "train", ["de/train-0", "en/train-0"]),
        ("hf://datasets/lab/tales@v1/de", "train", ["de/train-0"]),
    ],
)
def test_a_hub_data_set_sends_only_the_chosen_files_and_only_once(hub, source, split, texts):
    assert read(source, split)[0] == read(source, split)[0] == texts
    assert hub.sent == [f"{text}.parquet" for text in texts]
    assert Inputs([Path(source)]).names() == [source]


def test_without_a_card_the_names_give_the_splits(hub):
    hub.configs = None
    assert read("lab/tales")[0] == ["de/train-0", "en/train-0", "en/train-1"]
    assert read("lab/tales:validation")[0] == ["en/validation-0"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lab/tales", "has the subsets english, german: name one, as in lab/tales:english"),
        ("lab/tales:english:test", "has the splits train, validation .*as in lab/tales:english:train"),
        ("lab/tales@v2", "has no revision 'v2'"),
        ("lab/gated", "is gated"),
        ("lab/other", "neither a file nor a Hugging Face data set"),
        ("hf://datasets/lab/tales/fr/*", "No file of lab/tales matches"),
    ],
)
def test_what_the_hub_cannot_give_is_explained(hub, source, message):
    with pytest.raises(TierserveError, match=message):
        read(source)
    assert not hub.sent


def test_only_a_whole_download_serves_offline(hub, monkeypatch):
    read("lab/tales:german")
    hub.broken = "en/train-1.parquet"
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(TierserveError, match="the hub did not give it"):
            read("lab/tales:english")
    texts, told = read("lab/tales:german")
    assert (texts, "cached copy" in told) == (["de/train-0"], True)


def test_a_hub_data_set_trains_as_its_file_does(hub, run):
    hub.configs, hub.files = None, {"stories.parquet": parquet(text=stories())}
    command(*run, "--data", "lab/tales", "--out", "hub")
    command(*run, "--out", "file")
    assert_same_weights(Path("hub"), Path("file"))


def mixed(weights, sizes=(41, 201)):
    """The ids of part n count up from n thousand."""
    parts = [
        TextCorpus(ids=1000 * number + np.arange(size), vocabulary=BYTES, id_limit=2000, text_bytes=1, targets=size - 1)
        for number, size in enumerate(sizes)
    ]
    return mixture(parts, weights, BYTES)


@pytest.mark.parametrize(("weights", "counts"), [((3, 1), [9, 3]), ((0.1, 0.5), [2, 10]), ((), [2, 10])])
def test_every_batch_of_a_mix_has_its_shares_whatever_the_ranks(weights, counts):
    for step in (1, 2, 10**7):
        inputs = Batches(mixed(weights), 4, 12).for_step(step)[0]
        assert np.bincount(inputs[:, 0] // 1000).tolist() == pytest.approx(counts, abs=step > 2)
        shares = [Batches(mixed(weights), 4, 12, rank=rank, ranks=3).for_step(step)[0] for rank in range(3)]
        assert torch.equal(torch.stack(shares, dim=1).flatten(0, 1), inputs)


def test_each_part_of_a_mix_has_epochs_and_a_held_out_end_of_its_own():
    windows = Counter((Batches(mixed((1, 1)), 4, 100).for_step(1)[0][:, 0] // 4).tolist())
    assert windows == dict.fromkeys(range(10), 5) | dict.fromkeys(range(250, 300), 1)
    targets = torch.cat([batch[1].flatten() for batch in Batches(mixed((1, 1)).split(100)[1], 4, 2).in_order()])
    assert targets[targets >= 0].tolist() == [40, *range(1192, 1201)]


def test_prepared_folders_and_files_mix_and_the_weights_are_part_of_the_run(run, capsys):
    for name in "ab":
        write_jsonl(Path(f"{name}.jsonl"), stories(seed=ord(name)))
        command("prepare", "--data", f"{name}.jsonl", "--tokenizer", GOLDEN / "shell", "--out", f"tokens-{name}")
    command(*run, "--data", "tokens-a", "tokens-b", "--weights", 3, 1, "--out", "folders")
    command(*run, "--data", "tokens-a", "b.jsonl", "--weights", 0.75, 0.25, "--out", "both")
    assert_same_weights(Path("folders"), Path("both"))
    assert "differs in --weights" in refusal(capsys, *run, "--data", "tokens-*", "--out", "folders")
    assert "give one for each" in refusal(capsys, *run, "--data", "tokens-a", "--weights", 3, 1, "--out", "x")
    command("prepare", "--data", "a.jsonl", "--vocab-size", 260, "--out", "other")
    assert "other was prepared with another" in refusal(capsys, *run, "--data", "tokens-a", "other", "--out", "x")


def test_a_command_of_the_last_release_has_the_identity_that_it_had(corpus):
    digest = hashlib.sha256(corpus.read_bytes()).hexdigest()
    expected = {"--data": [digest, digest], "--valid": [digest], "--tokenizer": None}
    assert Inputs([corpus, corpus], [corpus]).identity(None) == expected
