import pytest

from tests.backends.contract import GOLDEN
from tierserve.errors import ModelError
from tierserve.model.rungs import open_ladder

ADVICE = "GGUF format.* the original repository with --dtype int8"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("flat/net.GGUF", "flat/config.json", "sizes/Q4/net-1.gguf", "blobs/sha256-00"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"{}" if name.endswith("json") else b"GGUF\3\0\0\0")


@pytest.mark.parametrize(
    "source",
    [
        *("flat", "flat/net.GGUF", "flat:int8", "sizes", "blobs/sha256-00"),
        *("lab/net/net.gguf", "lab/net-GGUF:Q4_K_M", "hf.co/lab/net-GGUF:Q4_K_M"),
    ],
)
def test_every_way_to_name_gguf_gets_the_same_advice(source):
    for sources in ([source], [source, str(GOLDEN / "standalone")]):
        with pytest.raises(ModelError, match=ADVICE):
            open_ladder(sources)


@pytest.mark.parametrize("tokenizer", ["flat", "flat/net.GGUF"])
def test_so_does_a_tokenizer(tokenizer):
    with pytest.raises(ModelError, match=ADVICE):
        open_ladder([str(GOLDEN / "standalone")], tokenizer=tokenizer)
