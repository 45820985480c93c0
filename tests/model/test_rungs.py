"""Opening a ladder from a list of MODEL[:DTYPE]."""

import json
import shutil
from itertools import permutations

import pytest
from tokenizers import Tokenizer

from tests.ladders import TOKENIZER, write_siblings
from tests.model.support import edit_json
from tests.serving import SHELL
from tierserve.errors import ModelError
from tierserve.model.lineup import Relation
from tierserve.model.rungs import open_ladder


@pytest.fixture(autouse=True)
def siblings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_siblings(tmp_path)


def tiers(*sources, **options):
    return [(tier.name, tier.model, tier.dtype) for tier in open_ladder(sources, **options).lineup.tiers]


def refusal(*sources, **options):
    with pytest.raises(ModelError) as caught:
        open_ladder(sources, **options)
    return str(caught.value)


def swap_two_ids(folder):
    file = folder / "tokenizer.json"
    model = json.loads(file.read_text())["model"]
    edit_json(file, model=model | {"vocab": model["vocab"] | {"a": 98, "b": 97}})


def add_tokens(folder, *tokens):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(folder / "tokenizer.json"))


def test_rungs_are_sorted_by_parameters_and_then_bits():
    expected = [("low", "small", "float32"), ("medium", "large", "int8"), ("max", "large", "float32")]
    for order in permutations(["small", "large:INT8", "large"]):
        assert tiers(*order, dtype="float32") == expected


def test_one_model_keeps_its_own_tiers_and_may_name_a_dtype():
    assert tiers("small:int8") == [("width_32", "small", "int8")]
    assert tiers()[0] == ("low", "shell-demo", "bfloat16")
    assert tiers(f"{SHELL}:float32")[-1] == ("max", "shell", "float32")


def test_a_colon_may_belong_to_the_model(siblings):
    for name in ("run:7", "run:int8"):
        shutil.copytree(siblings[0], name)
    assert {tier[1:] for tier in tiers("run:7", "run:7:int8", "run:int8", "run:int8:float32")} == {
        ("run:7", "bfloat16"),
        ("run:7", "int8"),
        ("run:int8", "bfloat16"),
        ("run:int8", "float32"),
    }
    assert [dtype for *_, dtype in tiers("random:standalone-proxy", "random:standalone-proxy:int8")] == [
        "int8",
        "bfloat16",
    ]
    assert "no folder run:8:" in refusal("run:8")
    assert "Unknown preset 'int8'" in refusal("random:int8")


def test_two_spellings_of_a_folder_are_one_model(siblings, tmp_path):
    (tmp_path / "link").symlink_to(siblings[0])
    assert open_ladder(["link:int8", str(siblings[0])]).lineup.relations[0][1] is Relation.CLOSE
    assert refusal("large", "link", "./small/:bfloat16").startswith("link and ./small/:bfloat16 are the same rung")


def test_the_top_gives_the_name_and_the_tokenizer_and_the_shortest_context_holds(siblings):
    add_tokens(siblings[2], *(f"<extra {index}>" for index in range(10)))  # more ids than the small one has rows
    edit_json(siblings[1] / "config.json", max_position_embeddings=100)
    ladder = open_ladder(["large", "middle", "small"])
    assert (ladder.top.name, ladder.top.vocabulary.size) == ("large", 267)
    assert (ladder.lineup.vocab_size, ladder.lineup.seq_len) == (272, 100)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        (["small", "large:int2"], ["'int2' in large:int2", "float32, bfloat16, int8, int4"]),
        (["small:"], ["Unknown DTYPE '' in small:"]),
        (["random:standalone-proxy:fp8"], ["'fp8' in random:standalone-proxy:fp8"]),
        (["small", "small"], ["small and small", "leave one out"]),
        (["small", "random:shell-119m-285m"], ["random:shell-119m-285m is a supernet", "beside small", "alone"]),
        (list("abcdef"), ["at most 5", "a, b, c, d, e, f", "leave out 1"]),
        (["small", "absent:int8"], ["no folder absent"]),
    ],
)
def test_a_refusal_names_the_rungs_and_the_fix(sources, words):
    message = refusal(*sources)
    assert [word for word in words if word not in message] == []


def test_tokenizers_must_agree_on_the_ids_that_both_define(siblings):
    swap_two_ids(siblings[0])
    message = refusal("large", "middle", "small:int8")
    assert "small:int8 and large disagree on 2 " in message and "id 97 is 'b' in one and 'a'" in message
    add_tokens(siblings[1], "<one>")
    add_tokens(siblings[2], "<other>")
    assert "id 257 is '<one>'" in refusal("middle", "large")


def test_a_given_tokenizer_serves_rungs_that_have_none_and_must_agree_with_the_rest(siblings):
    (siblings[2] / "tokenizer.json").unlink()
    assert "large has no tokenizer.json" in refusal("small", "large")
    assert open_ladder(["small", "large"], tokenizer=str(TOKENIZER)).top.vocabulary.size == 257
    swap_two_ids(siblings[0])
    assert "small and --tokenizer disagree" in refusal("small", "large", tokenizer=str(TOKENIZER))


def test_the_top_gives_no_id_past_its_table(siblings):
    add_tokens(siblings[2], *(f"<extra {index}>" for index in range(20)))
    assert open_ladder(["small", "large"]).top.vocabulary.size == 272


def test_a_revision_needs_a_hub_id_and_a_dtype_must_exist():
    assert "only to a Hugging Face id" in refusal("small", "large", revision="v1")
    assert "Unknown dtype 'int2'" in refusal("small", dtype="int2")
