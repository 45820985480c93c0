"""Show the tiers of a model or a ladder, and check its files. No weights are downloaded."""

from __future__ import annotations

import argparse
import json
from itertools import permutations
from typing import TYPE_CHECKING, Any, get_args

from tierserve.cli.options import MODELS_HELP, OneOf
from tierserve.cli.table import table
from tierserve.model.lineup import DType, Lineup, Relation, ServedTier

if TYPE_CHECKING:
    from tierserve.model.ladder import Ladder

SUPERNET_COLUMNS = {"name": "tier", "width": "width", "ffn_width": "FFN width", "heads": "heads"}
LADDER_COLUMNS = {"name": "tier", "model": "model", "dtype": "dtype", "layers": "layers", "width": "width"}
SIZE_COLUMNS = {"parameters": "parameters", "kv_bytes_per_token": "KV bytes/token", "loss": "loss"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", default=[], metavar="MODEL[:DTYPE]", help=MODELS_HELP)
    parser.add_argument("--revision", help="the branch, tag or commit of each Hugging Face id")
    parser.add_argument("--tokenizer", help="a tokenizer.json, its folder or a Hugging Face id (default: the model's)")
    dtypes = OneOf("auto", *get_args(DType))
    about = "how the weights would be held, where a model names no DTYPE (default: auto, which is bfloat16)"
    parser.add_argument("--dtype", type=dtypes, default="auto", metavar=dtypes.metavar, help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    from tierserve.model.rungs import outline_ladder

    ladder = outline_ladder(args.models, args.dtype, args.revision, args.tokenizer)
    facts = _facts(ladder)
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        print("\n".join(_ladder_text(facts) if len(ladder.rungs) > 1 else _supernet_text(facts)))


def _facts(ladder: Ladder) -> dict[str, Any]:
    """The facts outside `tiers` describe the top rung."""
    lineup, top = ladder.lineup, ladder.top
    return {
        "name": top.name,
        "revision": top.revision or None,
        "family": top.spec.architecture if top.spec.type == "llama" else top.spec.family.value,
        "nested": all(len(lineup.within(tier.index)) == tier.index + 1 for tier in lineup.tiers),
        "layers": top.spec.n_layers,
        "vocab_size": lineup.vocab_size,
        "context": lineup.seq_len,
        "tiers": [_tier_facts(ladder, tier) for tier in lineup.tiers],
        "moves": [_move_facts(lineup, old, new) for old, new in permutations(lineup.tiers, 2)],
    }


def _tier_facts(ladder: Ladder, tier: ServedTier) -> dict[str, Any]:
    model = ladder.rungs[tier.rung].model
    shape = model.spec.tiers[tier.level]
    return {
        "name": tier.name,
        "model": tier.model,
        "revision": model.revision or None,
        "dtype": tier.dtype,
        "layers": model.spec.n_layers,
        "width": shape.width,
        "ffn_width": shape.ffn_width,
        "heads": shape.heads,
        "kv_heads": tier.kv_heads,
        "parameters": tier.parameters,
        "kv_bytes_per_token": tier.kv_bytes,
        "loss": tier.loss,
    }


def _move_facts(lineup: Lineup, old: ServedTier, new: ServedTier) -> dict[str, str]:
    relation = lineup.relations[old.index][new.index]
    cost = "prefill" if relation is Relation.APART else "free"
    return {"from": old.name, "to": new.name, "kv": relation.name.lower(), "cost": cost}


def _tier_table(facts: dict[str, Any], columns: dict[str, str]) -> list[str]:
    return table([{heading: tier[key] for key, heading in (columns | SIZE_COLUMNS).items()} for tier in facts["tiers"]])


def _supernet_text(facts: dict[str, Any]) -> list[str]:
    title = "{name}: family {family}, {layers} layers, vocabulary {vocab_size:,}, context {context:,}"
    if facts["tiers"][0]["dtype"] == "float32":
        notes = ["KV bytes are for float32; the other types take half as many."]
    else:
        notes = ["KV bytes are for bfloat16, int8 and int4; float32 takes twice as many."]
    if facts["moves"]:
        notes.append(
            "KV nests: a request moves down a tier at no cost. A move up costs a prefill."
            if facts["nested"]
            else "KV does not nest: a move costs a prefill of what the new tier has not seen."
        )
    return [title.format_map(facts), "", *_tier_table(facts, SUPERNET_COLUMNS), "", *notes]


def _ladder_text(facts: dict[str, Any]) -> list[str]:
    names = [tier["name"] for tier in facts["tiers"]]
    title = (
        f"{facts['name']}: a ladder of {len(names)}, vocabulary {facts['vocab_size']:,}, context {facts['context']:,}"
    )
    costs = {(move["from"], move["to"]): move["cost"] for move in facts["moves"]}
    moves = [{"a move from": old, **{f"to {new}": costs.get((old, new), "-") for new in names}} for old in names]
    notes = {
        "prefill": "prefill: the new tier first reads the tokens that it has not seen.",
        "free": "free: one model at two precisions, so the new tier carries on from the same KV.",
    }
    used = [note for cost, note in notes.items() if cost in costs.values()]
    return [title, "", *_tier_table(facts, LADDER_COLUMNS), "", *table(moves), "", *used]
