"""Kinds of argument that several commands take."""

import argparse
import math
from contextlib import suppress

MODEL_HELP = "a run, one of its checkpoints, a model folder, a Hugging Face id or shell-demo"
TOKENIZER_HELP = "a tokenizer.json, a MODEL or other folder with one, or a Hugging Face id"
OTHER_TOKENIZER_HELP = f"{TOKENIZER_HELP}, in place of the model's"
DEVICES = ("auto", "cpu", "cuda")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
