"""Show a model's family and tiers, and check its files."""

import argparse
import json
from typing import Any

from tierserve.model.layout import tier_parameters
from tierserve.model.spec import Spec

KV_VALUE_BYTES = 2  # KV is held in 16 bits unless the weights are served in float32
COLUMNS = {
    "name": "tier",
    "width": "width",
    "ffn_width": "FFN width",
    "heads": "heads",
    "parameters": "parameters",
    "kv_bytes_per_token": "KV bytes/token",
    "loss": "loss",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_model_arguments(parser: argparse.ArgumentParser, *, optional: bool) -> None:
    kinds = "a folder, a Hugging Face id or random:PRESET" + (" (default: the bundled supernet)" if optional else "")
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=kinds)
    parser.add_argument("--revision", help="the branch, tag or commit of a Hugging Face id")


def run(args: argparse.Namespace) -> None:
    from tierserve.model.source import open_checkpoint

    checkpoint = open_checkpoint(args.model, revision=args.revision)
    facts = {"name": checkpoint.name, "revision": checkpoint.revision or None, **_facts(checkpoint.spec)}
    print(json.dumps(facts, indent=2) if args.json else _text(facts))


def _facts(spec: Spec) -> dict[str, Any]:
    return {
        "family": spec.family.value,
        "nested": spec.nested,
        "layers": spec.n_layers,
        "vocab_size": spec.vocab_size,
        "context": spec.seq_len,
        "tiers": [
            {
                "name": tier.name,
                "width": tier.width,
                "ffn_width": tier.ffn_width,
                "heads": tier.heads,
                "kv_heads": tier.kv_heads,
                "parameters": tier_parameters(spec, tier),
                "kv_bytes_per_token": spec.kv_values(tier) * KV_VALUE_BYTES,
                "loss": tier.loss,
            }
            for tier in spec.tiers
        ],
    }


def _text(facts: dict[str, Any]) -> str:
    tiers = facts["tiers"]
    columns = [
        [heading, *(_cell(tier[key]) for tier in tiers)]
        for key, heading in COLUMNS.items()
        if any(tier[key] is not None for tier in tiers)
    ]
    widths = [max(map(len, column)) for column in columns]
    rows = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in zip(*columns, strict=True)
    ]
    title = "{name}: family {family}, {layers} layers, vocabulary {vocab_size:,}, context {context:,}"
    notes = ["KV bytes are for bfloat16 and int8; float32 takes twice as many."]
    if len(tiers) > 1:
        notes.append(
            "KV nests: a request moves down a tier at no cost."
            if facts["nested"]
            else "KV does not nest: each tier has a cache of its own."
        )
    return "\n".join([title.format_map(facts), "", *rows, "", *notes])


def _cell(value: str | int | float | None) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f}" if isinstance(value, float) else value or "-"
