import gzip
import unicodedata
from dataclasses import replace

import pytest

from tests.backends.shared_pool import llama
from tierserve.comparison.data import CHARACTERS_PER_TOKEN, SAMPLE, read_text, tokenize
from tierserve.errors import TierserveError
from tierserve.model.ladder import Ladder, Rung

CLEAN = "    Café “au lait”.\n\nA second line."
SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines around": f"\n{CLEAN}\n \n\n",
    "trailing spaces": CLEAN.replace("\n", " \t\n"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    (tmp_path / "a.txt").write_bytes(SAVED[form].encode())
    assert read_text(tmp_path / "a.txt", 100) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b" \r\n\n", "holds no text"),
        ("a.txt", CLEAN.encode("cp1252"), "save it as UTF-8"),
        ("a.txt", CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "save it as UTF-8"),
        ("a.txt.gz", gzip.compress(b"plain", mtime=0), "no compression"),
        ("a.jsonl", b'{"text": "plain"}\n', "JSON Lines"),
        ("missing.txt", None, "No such file"),
        ("", None, "Is a directory"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TierserveError, match=message) as refusal:
        read_text(tmp_path / name, 100)
    assert str(tmp_path / name) in str(refusal.value)


def test_only_the_start_of_a_long_file_is_read(tmp_path):
    (tmp_path / "a.txt").write_bytes("é".encode() * 100_000 + b"\xff")
    assert read_text(tmp_path / "a.txt", 10) == "é" * 10 * CHARACTERS_PER_TOKEN


def test_the_bundled_sample_is_clean():
    assert read_text(SAMPLE, 2048) + "\n" == SAMPLE.read_text()


def test_a_token_that_one_rung_lacks_is_refused():
    large = llama("large", 2, 2, 1, 16)
    small = replace(large, name="small", spec=replace(large.spec, vocab_size=8))
    with pytest.raises(TierserveError, match="small lacks the token"):
        tokenize(Ladder.of([Rung(small), Rung(large)]), "Some text.", 100)
