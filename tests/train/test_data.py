import bz2
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.train.training import GOLDEN, command, refusal, stories, write_jsonl
from tierserve.errors import TierserveError
from tierserve.model.vocabulary import read_vocabulary
from tierserve_train.data import corpus as corpora
from tierserve_train.data.batches import Batches, shuffled
from tierserve_train.data.corpus import Corpus, open_corpus, prepare
from tierserve_train.data.shards import apply_markers

BYTES = read_vocabulary(GOLDEN / "shell")  # an id is a byte, and 256 ends a text
TEXTS = ["Zoë woke.\nIt was\u2028late.", "The end"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def tar(**members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def prepared(folder, name, content):
    (folder / name).write_bytes(content)
    return prepare([folder / name], folder / "out", BYTES, vocab_size=50432, seq_len=3)


def stream(*texts):
    return [256] + [id_ for text in texts for id_ in (*text.encode(), 256)]


FORMS = {
    "a.jsonl": LINES,
    "WINDOWS.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n").rstrip(),
    "a.jsonl.gz": gzip.compress(LINES),
    "a.json.bz2": bz2.compress(LINES),
    "a.ndjson.xz": lzma.compress(LINES),
    "a.jsonl.zst": b"".join(map(zstd, LINES.splitlines(keepends=True))),
    "a.parquet": parquet(text=TEXTS),
    "a.txt": b"\xef\xbb\xbf" + "<|endoftext|>".join(TEXTS).replace("\n", "\r\n").encode(),
    "a.txt.gz": gzip.compress("<|endoftext|>".join(TEXTS).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_tokens(tmp_path, name):
    assert prepared(tmp_path, name, FORMS[name]).ids.tolist() == stream(*TEXTS)


def test_a_long_plain_file_is_one_document(tmp_path):
    text = "a line\n" * 12_000 + "x" * 140_000
    assert prepared(tmp_path, "a.txt", text.encode()).ids.tolist() == stream(text)


FAULTS = {
    "cut.jsonl": (LINES + b'\n{"text": "cut', r"cut.jsonl, line 4: not valid JSON"),
    "list.jsonl": (LINES + b"[1]", r"list.jsonl, line 3: each line must hold one object"),
    "body.jsonl": (b'{"body": "x"}', r"body.jsonl, line 1: .*'body'.*--text-field"),
    "null.jsonl": (LINES + b'{"text": null}', r"null.jsonl, line 3: 'text' must be a string"),
    "half.jsonl": (rb'{"text": "\ud800"}', r"half.jsonl, line 1: .*surrogate"),
    "latin.jsonl": (LINES + b'{"text": "\xe9"}', r"latin.jsonl, line 3: this is not UTF-8"),
    "latin.txt": (b"fine\n" * 20_000 + b"caf\xe9", r"latin.txt, line 20001: this is not UTF-8"),
    "wide.txt": ("text".encode("utf-16-le"), r"wide.txt, line 1: this is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], r"Cannot read .*cut.jsonl.gz"),
    "cut.txt.zst": (zstd("".join(stories(9000)).encode())[:-12], r"Cannot read .*cut.txt.zst"),
    "not.txt.zst": (b"plain text", r"Cannot read .*not.txt.zst"),
    "null.parquet": (parquet(text=["x", None]), r"null.parquet, row 2: 'text' must be a string"),
    "body.parquet": (parquet(body=["x"]), r"body.parquet has no column 'text'"),
    "not.parquet": (b"plain text", r"Cannot read .*not.parquet"),
    "words.tar": (tar(**{"7.txt": b'["a"]'}), r"words.tar, member '7.txt': it is not a list of token ids"),
    "large.tar": (tar(**{"7.txt": b"[60000]"}), r"large.tar, member '7.txt': the id 60000"),
    "short.tar": (tar(**{"7.txt": b"[1]"}), r"no sequence of 4 ids"),
    "empty.txt": (b"", r"holds no text"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_record_is_named_and_nothing_is_left(tmp_path, name):
    with pytest.raises(TierserveError, match=FAULTS[name][1]):
        prepared(tmp_path, name, FAULTS[name][0])
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_authors_shards_follow_their_manifest(tmp_path):
    members = {"0.json.gz": gzip.compress(b"[1, 2, 3, -1]"), "1.txt": b"[9]", "2.txt": b"[4, 5, 6, 7, 8, 9]"}
    (tmp_path / "listed.tar").write_bytes(tar(**members))
    (tmp_path / "unlisted.tar").write_bytes(tar(**members))
    (tmp_path / "manifest.jsonl").write_text('{"shard": "listed", "num_sequences": 3}\n')
    command("prepare", "--data", tmp_path, "--out", tmp_path / "out", "--tokenizer", GOLDEN / "shell", "--seq-len", 3)
    corpus = open_corpus(tmp_path / "out")
    first, second = corpus.ids.reshape(2, 4).tolist()
    assert first == [1, 2, 3, 50431]
    assert second in ([4, 5, 6, 7], [5, 6, 7, 8], [6, 7, 8, 9])
    assert sorted(Batches(corpus, 3, 2).for_step(1)[1].tolist()) == [first[1:], second[1:]]


def test_markers_mask_the_prompt_and_the_padding():
    ids = np.array([1, 2, 50300, 3, 4, 50400])
    inputs, targets = apply_markers(ids[:-1], ids[1:], -100)
    assert (inputs.tolist(), targets.tolist()) == ([1, 2, 3, 4, 50400], [-100, 3, 4, -100, -100])


def test_a_new_tokenizer_gives_the_text_back(corpus, tmp_path):
    command("prepare", "--data", corpus, "--out", tmp_path / "out", "--vocab-size", 280)
    made = open_corpus(tmp_path / "out")
    assert made.vocabulary.size == 280
    assert made.vocabulary.tokenizer.decode(made.ids.tolist()) == "".join(stories())
    assert made.bytes_per_token > 1.3


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "CHARACTERS_AT_ONCE", 2**12)
    path, peaks = write_jsonl(tmp_path / "a.jsonl", stories(300)), []
    for number, times in enumerate((1, 1, 10)):  # the first pays for imports
        tracemalloc.start()
        prepare([path] * times, tmp_path / str(number), BYTES, vocab_size=272, seq_len=8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_prepare_leaves_a_used_folder_alone(corpus, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in refusal(capsys, "prepare", "--data", corpus, "--out", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_or_newer_corpus_is_refused(tmp_path):
    prepared(tmp_path, "a.jsonl", LINES)
    (tmp_path / "out/tokens.bin").write_bytes(b"ab")
    with pytest.raises(TierserveError, match="prepare it again"):
        open_corpus(tmp_path / "out")
    (tmp_path / "out/corpus.json").write_text('{"format_version": 2}')
    with pytest.raises(TierserveError, match="upgrade"):
        open_corpus(tmp_path / "out")


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, 0, 0) for index in range(count)) == list(range(count))


def test_an_epoch_visits_each_window_once_whatever_the_number_of_ranks():
    corpus = Corpus(np.arange(101), BYTES, 101, 1.0)
    epochs = [Batches(corpus, 5, 20).for_step(step) for step in (1, 2)]
    for inputs, targets in epochs:
        assert torch.equal(targets, inputs + 1)
        assert sorted((inputs[:, 0] // 5).tolist()) == list(range(20))
    assert not torch.equal(epochs[0][0], epochs[1][0])
    shares = [Batches(corpus, 5, 20, rank=rank, ranks=4).for_step(1)[0] for rank in range(4)]
    assert torch.equal(torch.stack(shares, dim=1).flatten(0, 1), epochs[0][0])


def test_validation_predicts_every_token_once_over_the_ranks():
    corpus = Corpus(np.arange(48), BYTES, 48, 1.0)
    ranks = [list(Batches(corpus, 5, 3, rank=rank, ranks=3).in_order()) for rank in range(3)]
    assert {len(batches) for batches in ranks} == {4}
    targets = torch.cat([batch[1].flatten() for batches in ranks for batch in batches])
    assert sorted(targets[targets >= 0].tolist()) == list(range(1, 48))
