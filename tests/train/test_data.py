import bz2
import gzip
import hashlib
import io
import json
import lzma
import random
import tarfile
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.ipc
import pytest
import torch

from tests.train.data_files import BYTES, arrow, parquet, prepared
from tests.train.training import GOLDEN, command, refusal, stories
from tierserve.errors import TierserveError
from tierserve_train.data import preparing, workers
from tierserve_train.data.batches import Batches
from tierserve_train.data.formats import text_files
from tierserve_train.data.preparing import ReadOptions, prepare
from tierserve_train.data.shards import apply_markers
from tierserve_train.data.shuffle import shuffled
from tierserve_train.data.store import open_corpus
from tierserve_train.data.text_corpus import TextCorpus

TEXTS = ["Zoë woke.\nIt was\u2028late.", "The end"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def table(header, row):
    return (header + "".join(row.format(text) for text in TEXTS)).encode()


def counting(count):
    return TextCorpus(ids=np.arange(count), vocabulary=BYTES, id_limit=count, text_bytes=count, targets=count - 1)


def tar(**members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def stream(*texts):
    return [256] + [id_ for text in texts for id_ in (*text.encode(), 256)]


FORMS = {
    "a.jsonl": LINES,
    "WINDOWS.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n").rstrip(),
    "a.jsonl.gz": gzip.compress(LINES),
    "a.json.bz2": bz2.compress(LINES),
    "a.ndjson.xz": lzma.compress(LINES),
    "a.jsonl.zst": b"".join(map(zstd, LINES.splitlines(keepends=True))),
    "array.json": json.dumps([{"Text": text, "tags": ["]"]} for text in TEXTS], indent=2).encode(),
    "strings.json.zstd": zstd(json.dumps(TEXTS).encode()),
    "objects.json": "".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode(),
    "a.csv": table("id,text\n", '1,"{}"\n'),
    "excel.CSV": b"\xef\xbb\xbf" + table("Text;Note, if any;\n", '"{}";a, b;\n;;\n').replace(b"\n", b"\r\n"),
    "titled.csv": table("sep=;\nStories;\n\nid;TEXT \n", '1;"{}"\n'),
    "typed.csv": table("id, text\n", '1, "{}"\n'),
    "joined.csv.gz": gzip.compress(table("", 'id,text\n1,"{}"\n')),
    "pandas.tsv": table("\ttext\n", '0\t"{}"\n'),
    "stream.arrow": arrow(id=[1, 2], text=TEXTS),
    "file.feather": arrow(pyarrow.ipc.new_file, Text=pyarrow.array(TEXTS).dictionary_encode()),
    "a.parquet": parquet(text=TEXTS),
    "a.txt": b"\xef\xbb\xbf" + "<|endoftext|>".join(TEXTS).replace("\n", "\r\n").encode(),
    "a.txt.gz": gzip.compress("<|endoftext|>".join(TEXTS).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_tokens(tmp_path, name):
    assert prepared(tmp_path, name, FORMS[name]).ids.tolist() == stream(*TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("one.csv", 'text\nWell, yes; no\n"Say ""no"""\n', ["Well, yes; no", 'Say "no"']),
        ("raw.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"Bye"\n', ['"Hi," she said', '"Bye"']),
        ("spaces.csv", "id,text\n1,  indented\n2,NA\n3,007\n", ["  indented", "NA", "007"]),
        ("book.csv", "id,text\n1," + "x" * 140_000, ["x" * 140_000]),
    ],
    ids=lambda value: value[:10] if isinstance(value, str) else "",
)
def test_a_cell_is_read_as_it_was_written(tmp_path, name, content, texts):
    assert prepared(tmp_path, name, content.encode()).ids.tolist() == stream(*texts)


@pytest.mark.parametrize("seed", range(8))
def test_a_json_array_read_in_pieces_is_what_the_whole_file_decodes_to(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", chance.randint(1, 9))
    texts = ["".join(chance.choices('ab"\\[]{},\n 😀é', k=chance.randint(1, 40))) for _ in range(30)]
    others = [-1.5e-7, None, True, float("-inf"), {"a": [12345, {}]}]
    records = [chance.choice([text, {"other": chance.choice(others), "text": text}]) for text in texts]
    content = json.dumps(records, indent=chance.choice([None, 1]), ensure_ascii=seed % 2)
    assert prepared(tmp_path, "a.json", content.encode()).ids.tolist() == stream(*texts)


NULLS = {
    "a.jsonl": (b'{"text": "a"}\n{"text": null}\n{"text": NaN}', "line 2"),
    "a.json": (b'["a",\nnull, ""]', "line 2, record 2"),
    "a.csv": (b'id,text\n1,a\n2,\n3,""', "line 3"),
    "a.parquet": (parquet(text=["a", None, ""]), "row 2"),
    "a.arrow": (arrow(text=["a", None, None]), "row 2"),
}


@pytest.mark.parametrize("name", NULLS)
def test_null_texts_are_skipped_and_counted(tmp_path, capsys, name):
    assert prepared(tmp_path, name, NULLS[name][0]).ids.tolist() == stream("a")
    told = f"Skipped 2 records with a null or empty text (first: {tmp_path / name}, {NULLS[name][1]}).\n"
    assert capsys.readouterr().err == told


def test_empty_files_among_others_are_counted(corpus, tmp_path, capsys):
    for name, content in {"a.txt": "", "b.csv": "id,text\n", "c.json": "[]", "d.jsonl": "\n"}.items():
        (tmp_path / name).write_text(content)
    command("prepare", "--data", corpus, tmp_path, "--tokenizer", GOLDEN / "shell", "--out", tmp_path / "out")
    assert f"Skipped 4 empty files (first: {tmp_path / 'a.txt'})." in capsys.readouterr().err


@pytest.mark.parametrize(("field", "text"), [("text", "a"), ("Text", "b"), ("BODY", "c")])
def test_the_flag_settles_the_column(tmp_path, field, text):
    assert prepared(tmp_path, "a.csv", b"text,Text,body\na,b,c", field=field).ids.tolist() == stream(text)


def test_a_text_beside_a_conversation_is_read_as_it_always_was(tmp_path, capsys):
    assert prepared(tmp_path, "a.jsonl", b'{"messages": [], "text": "a"}').ids.tolist() == stream("a")
    assert "--text-field messages" in capsys.readouterr().err


def test_so_is_one_beside_another_spelling(tmp_path, capsys):
    assert prepared(tmp_path, "a.jsonl", b'{"Text": "b", "text": "a"}').ids.tolist() == stream("a")
    assert "--text-field Text" in capsys.readouterr().err


def test_a_long_plain_file_is_one_document(tmp_path):
    text = "a line\n" * 12_000 + "x" * 140_000
    assert prepared(tmp_path, "a.txt", text.encode()).ids.tolist() == stream(text)


FAULTS = {
    "cut.jsonl": (LINES + b'\n{"text": "cut', r"cut.jsonl, line 4: not valid JSON"),
    "list.jsonl": (LINES + b"[1]", r"list.jsonl, line 3: each line must hold one object"),
    "body.jsonl": (b'{"body": "x"}', r"body.jsonl, line 1: .*'body'.*--text-field"),
    "number.jsonl": (LINES + b'{"text": 7}', r"number.jsonl, line 3: 'text' must be a string"),
    "cut.json": (b'[\n"a",\n"b"', r"cut.json, line 3: not valid JSON"),
    "comma.json": (b'[\n{"text": "a"},\n]', r"comma.json, line 3: not valid JSON"),
    "inner.json": (b'[{\n"text": "a",\n"id": ?}' + b',"b"' * 99 + b"]", r"inner.json, line 3: not valid JSON"),
    "body.json": (b'[{"text": "a"}, {"body": "b"}]', r"body.json, line 1, record 2: .*'body'.*--text-field"),
    "none.csv": (b"Stories\ntitle;kind\na;text", r"none.csv, line 2: .*\['title', 'kind'\].*--text-field"),
    "two.csv": (b"id,Text,TEXT\n1,a,b", r"two.csv, line 1: several .*\['Text', 'TEXT'\].*--text-field"),
    "same.tsv": (b"text\ttext\na\tb", r"same.tsv, line 1: several .*Rename one"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,Well, no', r"comma.csv, line 4: the row has 3 cells, and the header 2"),
    "break.csv": (b"text,id\nOne\nline,1", r"break.csv, line 2: the row has 1 cell"),
    "quote.csv": (b'id,text\n1,a\n2,"b\n3,c', r"quote.csv, line 3: a quoted cell does not end"),
    "latin.csv": (b"id,text\n1,caf\xe9", r"latin.csv, line 2: this is not UTF-8"),
    "two.arrow": (arrow(Text=["a"], Messages=["b"]), r"two.arrow: several .*\['Text', 'Messages'\]"),
    "cut.arrow": (arrow(text=TEXTS)[:-20], r"Cannot read .*cut.arrow"),
    "half.jsonl": (rb'{"text": "\ud800"}', r"half.jsonl, line 1: .*surrogate"),
    "latin.jsonl": (LINES + b'{"text": "\xe9"}', r"latin.jsonl, line 3: this is not UTF-8"),
    "latin.txt": (b"fine\n" * 20_000 + b"caf\xe9", r"latin.txt, line 20001: this is not UTF-8"),
    "wide.txt": ("text".encode("utf-16-le"), r"wide.txt, line 1: this is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], r"Cannot read .*cut.jsonl.gz"),
    "cut.txt.zst": (zstd("".join(stories(9000)).encode())[:-12], r"Cannot read .*cut.txt.zst"),
    "not.txt.zst": (b"plain text", r"Cannot read .*not.txt.zst"),
    "bytes.parquet": (parquet(text=[None, b"x"]), r"bytes.parquet, row 2: 'text' must be a string"),
    "body.parquet": (parquet(body=["x"]), r"body.parquet: there is no column 'text' .*\['body'\]"),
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


def test_workers_give_the_tokens_of_one_process_in_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "CHARACTERS_AT_ONCE", 100)
    content = json.dumps(stories()).encode()
    assert prepared(tmp_path, "a.json", content, workers=2).ids.tolist() == stream(*stories())


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "CHARACTERS_AT_ONCE", 2**12)
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 2**10)
    monkeypatch.setattr(workers, "FEW_TASKS", 2)
    peaks, path = [], tmp_path / "a.json"
    for number, count in enumerate((600, 600, 6000)):  # the first pays for imports
        path.write_text(json.dumps(stories(count)))
        tracemalloc.start()
        prepare([path], tmp_path / str(number), BYTES, vocab_size=272, seq_len=8, reading=ReadOptions(workers=1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]  # how many results wait at the peak is a matter of timing


def test_prepare_leaves_a_used_folder_alone(corpus, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in refusal(capsys, "prepare", "--data", corpus, "--out", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_damaged_or_newer_corpus_is_refused(tmp_path):
    prepared(tmp_path, "a.jsonl", LINES)
    (tmp_path / "out/tokens.bin").write_bytes(b"ab")
    with pytest.raises(TierserveError, match="prepare it again"):
        open_corpus(tmp_path / "out")
    (tmp_path / "out/corpus.json").write_text('{"format_version": 3}')
    with pytest.raises(TierserveError, match="upgrade"):
        open_corpus(tmp_path / "out")


PACKED = {f"{row}.txt": json.dumps([row, 1, 2, 50300, *range(row, row + 20), 50400]).encode() for row in range(60)}
RELEASED = {  # digests of corpus.json and of some batches, as release c414a4f made them
    "a.json": (json.dumps(stories()).encode(), "ff293dd015d83a44", "27dded4400316920"),
    "a.tar": (tar(**PACKED), "54aa102fdfbd71e9", "e6fb0b5ba83fa026"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_corpus_and_its_batches_are_those_of_the_last_release(tmp_path, name):
    content, *digests = RELEASED[name]
    train, valid = prepared(tmp_path, name, content, seq_len=20).split(100)
    batches = [*map(Batches(train, 16, 8, 3, 1, 2).for_step, (1, 2, 500)), *Batches(valid, 16, 3, 0, 1, 2).in_order(70)]
    listed = repr([[part.tolist() for part in batch] for batch in batches]).encode()
    record = (tmp_path / "out/corpus.json").read_bytes()
    assert [hashlib.sha256(each).hexdigest()[:16] for each in (record, listed)] == digests


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, 0, 0) for index in range(count)) == list(range(count))


def test_an_epoch_visits_each_window_once_whatever_the_number_of_ranks():
    corpus = counting(101)
    epochs = [Batches(corpus, 5, 20).for_step(step) for step in (1, 2)]
    for inputs, targets in epochs:
        assert torch.equal(targets, inputs + 1)
        assert sorted((inputs[:, 0] // 5).tolist()) == list(range(20))
    assert not torch.equal(epochs[0][0], epochs[1][0])
    shares = [Batches(corpus, 5, 20, rank=rank, ranks=4).for_step(1)[0] for rank in range(4)]
    assert torch.equal(torch.stack(shares, dim=1).flatten(0, 1), epochs[0][0])


def test_validation_predicts_every_token_once_over_the_ranks():
    corpus = counting(48)
    ranks = [list(Batches(corpus, 5, 3, rank=rank, ranks=3).in_order()) for rank in range(3)]
    assert {len(batches) for batches in ranks} == {4}
    targets = torch.cat([batch[1].flatten() for batches in ranks for batch in batches])
    assert sorted(targets[targets >= 0].tolist()) == list(range(1, 48))
