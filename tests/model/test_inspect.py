import json
from argparse import ArgumentParser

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
