"""Write one tier of a supernet as a checkpoint of its own."""

import argparse
from pathlib import Path

from tierserve.errors import TierserveError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "a folder, a Hugging Face id or random:PRESET (default: the bundled supernet)"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=kinds)
    parser.add_argument("--revision", help="the branch, tag or commit of a Hugging Face id")
    parser.add_argument("--tier", required=True, help="the tier's name, as `tierserve inspect` lists it")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="(default: float32)")
    parser.add_argument("--tokenizer", help="a tokenizer.json, its folder or a Hugging Face id (default: the model's)")


def run(args: argparse.Namespace) -> None:
    from tierserve.model.source import open_model

    out: Path = args.out
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TierserveError(f"{out} is in use, and nothing is overwritten: give --out a new or empty folder.")
    model = open_model(args.model, revision=args.revision, tokenizer=args.tokenizer)
    tier = model.spec.tier(args.tier)

    import torch

    from tierserve.model.extract import extract
    from tierserve.model.formats.export import write_model
    from tierserve.model.tensor_shapes import tier_parameters

    write_model(extract(model, tier), out, getattr(torch, args.dtype))
    print(f"Wrote tier {tier.name} of {model.name} ({tier_parameters(model.spec, tier):,} parameters) to {out}")
