"""Kinds of argument that several commands take."""

import argparse
import math

MODEL_HELP = "a run, one of its checkpoints, a model folder, a Hugging Face id or shell-demo"
TOKENIZER_HELP = "a tokenizer.json, a folder with one, or a Hugging Face id"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return float(text)
