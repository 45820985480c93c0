import json
from argparse import ArgumentParser

from tests.ladders import write_llama
from tests.model.support import copy_golden, edit_json
from tierserve.cli import inspect as command


def run(capsys, *arguments):
    parser = ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args([*map(str, arguments)]))
    return capsys.readouterr().out


def test_json_has_the_papers_figures(capsys):
    facts = json.loads(run(capsys, "random:shell-375m-906m", "--json"))
    low, *_, top = ([t[key] for key in ("name", "width", "parameters", "kv_bytes_per_token")] for t in facts["tiers"])
    assert facts["family"] == "shell"
    assert (low, top) == (["low", 1024, 371_852_288, 128 * 1024], ["max", 2048, 911_476_736, 256 * 1024])


def test_the_table_has_a_row_per_tier_and_needs_no_tokenizer(capsys, tmp_path):
    folder = copy_golden("matformer", tmp_path)
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "model.json", tier_losses={"2": 3.14159})
    title, _, heading, *rows = run(capsys, folder).splitlines()
    assert title == "matformer: family matformer, 3 layers, vocabulary 272, context 256"
    assert heading.endswith("KV bytes/token   loss")
    assert [(row.split()[0], row.split()[-1]) for row in rows[:2]] == [("low", "3.142"), ("medium", "-")]
    assert "does not nest" in rows[-1]


def test_only_a_shell_nests(capsys):
    shell, matformer = (
        json.loads(run(capsys, f"random:{kind}-119m-285m", "--json")) for kind in ("shell", "matformer")
    )
    assert (shell["nested"], matformer["nested"]) == (True, False)
    assert {"from": "max", "to": "low", "kv": "exact", "cost": "free"} in shell["moves"]
    assert {"from": "low", "to": "max", "kv": "apart", "cost": "prefill"} in shell["moves"]


def test_a_ladder_shows_each_tiers_model_and_what_a_move_costs(capsys, tmp_path):
    small = write_llama(tmp_path / "small", layers=1, width=32, heads=2, kv_heads=1, head_dim=16)
    large = write_llama(tmp_path / "large", layers=2, width=64, heads=4, kv_heads=2, head_dim=16)
    rungs = [f"{large}:float32", f"{large}:bfloat16", small, large, "--dtype", "int8"]
    facts = json.loads(run(capsys, *rungs, "--json"))
    assert (facts["name"], facts["nested"], facts["layers"]) == ("large", False, 2)
    assert [[tier[key] for key in ("name", "model", "dtype", "kv_bytes_per_token")] for tier in facts["tiers"]] == [
        ["low", "small", "int8", 64],
        ["medium", "large", "int8", 256],
        ["high", "large", "bfloat16", 256],
        ["max", "large", "float32", 512],
    ]
    free = {(move["from"], move["to"], move["kv"]) for move in facts["moves"] if move["cost"] == "free"}
    assert free == {("medium", "high", "close"), ("high", "medium", "close")}
    rows = [line.split() for line in run(capsys, *rungs).splitlines()]
    assert ["low", "small", "int8"] in [row[:3] for row in rows]
    assert ["medium", "prefill", "-", "free", "prefill"] in rows
