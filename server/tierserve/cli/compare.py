"""Measure each tier's quality, speed and memory on this machine, to choose a ladder."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tierserve.cli.options import Number, add_engine_arguments
from tierserve.cli.table import Cell, table
from tierserve.logs import configure_logging

if TYPE_CHECKING:
    from tierserve.comparison.report import Report, TierReport

MB = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="FILE", help="UTF-8 text to score (default: a bundled sample)")
    about = "how much of the text to score, from its start (default: 2048)"
    parser.add_argument("--max-tokens", type=Number(int, 1, 1_000_000), default=2048, metavar="N", help=about)
    parser.add_argument("--json", action="store_true", help="print one JSON object (default: a table)")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from tierserve.comparison.data import SAMPLE, read_text, tokenize
    from tierserve.model.rungs import open_ladder

    configure_logging()
    text = read_text(args.data or SAMPLE, args.max_tokens)  # a bad file fails before any download
    ladder = open_ladder(args.models, args.dtype, args.revision, args.tokenizer).rounded(args.rope_rounding)
    ids = tokenize(ladder, text, args.max_tokens)
    from tierserve.comparison.report import compare  # only now, so that a typo fails before torch loads

    report = compare(
        ladder, ids, device=args.device, backend=args.backend, threads=args.threads, kv_cache_mb=args.kv_cache_mb
    )
    if args.json:
        print(json.dumps({"data": str(args.data) if args.data else None, **asdict(report)}, indent=2))
    else:
        print("\n".join(_text(report, str(args.data or "the bundled sample"))))


def _text(report: Report, source: str) -> list[str]:
    where = f"{report.backend} on {report.device}" + (f", threads: {report.threads}" if report.device == "cpu" else "")
    marks = [
        f"* {tier.name} is worse and no faster than {tier.dominated_by}, so it is not worth serving here."
        for tier in report.tiers
        if tier.dominated_by
    ]
    return [
        f"{report.tokens:,} tokens of {source}; {where}",
        "",
        *table([_row(tier) for tier in report.tiers]),
        "",
        f"Loss and KL are in nats a token. Speeds are tokens a second in all, at a context of {report.context}.",
        f"The weights of all tiers together take {report.weight_bytes / MB:,.0f} MB.",
        *marks,
    ]


def _row(tier: TierReport) -> dict[str, Cell]:
    return {
        "tier": f"{tier.name} *" if tier.dominated_by else tier.name,
        "model": tier.model,
        "dtype": tier.dtype,
        "loss": tier.loss,
        "KL": tier.kl_from_top,
        "same top": tier.same_top_token,
        "alone": _round(tier.tokens_per_second),
        "16 streams": _round(tier.tokens_per_second_16_streams),
        "weights MB": _round(tier.weight_bytes / MB),
        "KV bytes/token": tier.kv_bytes_per_token,
    }


def _round(value: float) -> int | float:
    return round(value) if value >= 10 else value
