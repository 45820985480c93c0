"""Tokenize a corpus once, for any number of runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tierserve_train.cli.data_options import add_data, reading
from tierserve_train.cli.options import TOKENIZER_HELP, count


def add_arguments(command: ArgumentParser) -> None:
    add_data(
        command, summary="text or conversations: files, folders, patterns or Hugging Face data sets", required=True
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR")
    command.add_argument("--tokenizer", help=f"{TOKENIZER_HELP} (default: train one)")
    command.add_argument("--vocab-size", type=count, help="default: shell-demo's for text, and 50432 for tar shards")
    command.add_argument("--seq-len", type=count, default=2048, help="the context that tar shards are packed for")


def run(args: Namespace) -> None:
    from tierserve.model.source import PAPER_VOCAB_SIZE
    from tierserve_train.data.chat_corpus import ChatCorpus
    from tierserve_train.data.preparing import prepare
    from tierserve_train.data.shards import is_shard_source
    from tierserve_train.data.sources import local_matches
    from tierserve_train.presets import DEFAULT, PRESETS
    from tierserve_train.progress import say
    from tierserve_train.runs.model_loader import open_tokenizer

    first = [*local_matches(args.data[0]), args.data[0]][0]
    usual = PAPER_VOCAB_SIZE if is_shard_source(first) else PRESETS[DEFAULT]["model"]["vocab_size"]
    corpus = prepare(
        args.data,
        args.out,
        open_tokenizer(args.tokenizer),
        vocab_size=args.vocab_size or usual,
        seq_len=args.seq_len,
        reading=reading(args),
    )
    wrote = f"Wrote {len(corpus.ids):,} tokens to {args.out}"
    if isinstance(corpus, ChatCorpus):
        print(f"{wrote}, in {len(corpus.bounds) - 1:,} sequences. {corpus.targets:,} are the assistant's.")
    else:
        if args.chat_template:
            say("--chat-template was not used: it lays out conversations, and the data has none.")
        print(f"{wrote}, at {corpus.bytes_per_token:.2f} bytes of text each.")
