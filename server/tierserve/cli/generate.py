"""Write one answer in the terminal, with no server."""

import argparse
import math
import random
import re
import sys
import time

import tierserve
from tierserve.cli.options import Number, add_engine_arguments, add_input_arguments
from tierserve.errors import ModelError
from tierserve.logs import configure_logging

DEFAULT_PROMPT = "Once upon a time"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help=f"the text to continue (default: {DEFAULT_PROMPT!r})")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message (default: off)")
    parser.add_argument("--tier", help="a tier's name, or all for each in turn (default: the top one)")
    parser.add_argument(
        "--max-tokens", type=Number(int, 1), default=128, metavar="N", help="the longest answer (default: 128)"
    )
    parser.add_argument(
        "--temperature", type=Number(float, 0, 2), default=0.7, metavar="T", help="0 is greedy (default: 0.7)"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes the answer repeatable (default: a random one)")
    add_engine_arguments(parser)
    add_input_arguments(parser)


def run(args: argparse.Namespace) -> None:
    configure_logging()
    names = ["sampling_defaults", "special_tokens_in_messages"]
    names += ("revision", "tokenizer", "device", "backend", "dtype", "threads", "kv_cache_mb", "rope_rounding")
    try:
        llm = tierserve.LLM(args.models, **{name: getattr(args, name) for name in names})
    except ModelError as error:
        if args.prompt is None and any(" " in model for model in args.models):
            raise ModelError(f"{error} If that is your prompt, put --prompt before it.") from error
        raise

    text = DEFAULT_PROMPT if args.prompt is None else args.prompt
    prompt = [{"role": "user", "content": text}] if args.chat else text
    seed = random.getrandbits(32) if args.seed is None else args.seed  # one for all tiers, so that they compare
    options = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": seed}
    for tier in llm.tiers if args.tier == "all" else [args.tier or llm.tiers[-1]]:
        lead, times = "" if args.chat else text, []
        for piece in llm.stream(prompt, tier=tier, include_reasoning=True, **options):
            times.append(time.monotonic())
            print(lead + _CONTROLS.sub("\ufffd", piece), end="", flush=True)
            lead = ""
        speed = (len(times) - 1) / (times[-1] - times[0] or math.inf)
        print(flush=True)
        print(f"[{tier}: {len(times)} tokens, {speed:,.0f} a second]\n", file=sys.stderr)
