"""Kinds of argument that several commands take."""

import argparse

MODEL_HELP = "a run, one of its checkpoints, a model folder or a Hugging Face id"
TOKENIZER_HELP = "a tokenizer.json, a folder with one, or a Hugging Face id"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
