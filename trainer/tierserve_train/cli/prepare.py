"""Tokenize a corpus once, for any number of runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierserve_train.cli.data_options import add_data
from tierserve_train.cli.options import TOKENIZER_HELP, count


def add_arguments(command: ArgumentParser) -> None:
    add_data(command, required=True)
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    command.add_argument("--vocab-size", type=count, help="default: shell-demo's for text, and 50432 for tar shards")
    command.add_argument("--seq-len", type=count, default=2048, help="the context that tar shards are packed for")


def run(args: Namespace) -> None:
    from tierserve.model.source import PAPER_VOCAB_SIZE, open_vocabulary
    from tierserve_train.data.corpus import prepare
    from tierserve_train.data.shards import is_shard_source
    from tierserve_train.presets import DEFAULT, PRESETS

    usual = PAPER_VOCAB_SIZE if is_shard_source(args.data[0]) else PRESETS[DEFAULT]["model"]["vocab_size"]
    prepared = prepare(
        args.data,
        args.out,
        open_vocabulary(args.tokenizer) if args.tokenizer else None,
        vocab_size=args.vocab_size or usual,
        seq_len=args.seq_len,
        field=args.text_field or "text",
    )
    print(f"Wrote {len(prepared.ids):,} tokens to {args.out}, at {prepared.bytes_per_token:.2f} bytes of text each.")
