"""Prompts of real text, and LAMBADA's questions and their scoring."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tierserve.bench.result import Result
from tierserve.bench.workload import Call

Tokenize = Callable[[str], list[int]]

LEAST_PARAGRAPH = 400  # characters; shorter lines are mostly headings and lists


def with_text(calls: Sequence[Call], text: Path, tokenize: Tokenize) -> list[Call]:
    """Each prompt is the opening of a paragraph, and runs on into others if it is longer."""
    paragraphs = [line.strip() for line in text.read_text("utf-8").splitlines() if len(line) >= LEAST_PARAGRAPH]
    if not paragraphs:
        raise SystemExit(f"{text} has no line of {LEAST_PARAGRAPH} characters. Give it a paragraph on each line.")
    rng = random.Random(0)

    def prompt(length: int) -> list[int]:
        ids: list[int] = []
        while len(ids) < length:
            ids += tokenize(rng.choice(paragraphs) + "\n")
        return ids[:length]

    return [replace(call, prompt=prompt(call.prompt_length)) for call in calls]


def read_lambada(path: Path, count: int) -> list[tuple[str, str]]:
    """The first passages, each as its context and its last word. The word keeps the space before it."""
    lines = path.read_text("utf-8").strip().split("\n")[:count]
    if len(lines) < count:
        raise SystemExit(f"{path} has only {len(lines)} passages. Ask for fewer requests.")
    parts = (json.loads(line)["text"].rpartition(" ") for line in lines)
    return [(context, space + word) for context, space, word in parts]


def questions(passages: Sequence[tuple[str, str]], arrivals: Sequence[Call], tokenize: Tokenize) -> list[Call]:
    return [
        Call(call.arrival, tokenize(context), len(tokenize(word)))
        for call, (context, word) in zip(arrivals, passages, strict=True)
    ]


def right_and_on_time(results: Sequence[Result], words: Sequence[str]) -> float:
    return sum(bool(result.kept) and result.text == word for result, word in zip(results, words, strict=True)) / len(
        words
    )
