"""Flags that can also be set as TIERSERVE_<NAME>, and the flags that choose a model and an engine."""

import argparse
import json
import math
import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args, get_type_hints

from tierserve.engine.config import EngineConfig
from tierserve.serving.input_settings import InputSettings

Parse = Callable[[str], Any]

MODELS_HELP = (
    "a folder, a Hugging Face repository id, or random:PRESET; up to five make a ladder, with a tier for each "
    "(default: the bundled supernet)"
)


def _variable(flag: str) -> str:
    return "TIERSERVE_" + flag.lstrip("-").replace("-", "_").upper()


def setting(
    parser: argparse._ActionsContainer,
    flag: str,
    about: str,
    parse: Parse = str,
    *,
    default: object = None,
    unset: str = "none",
    **options: Any,
) -> None:
    """`unset` says in the help what a default of None means. The help never shows the environment's value."""
    variable = _variable(flag)
    given = os.environ.get(variable, "").strip()
    if given.startswith("tcp://"):  # Kubernetes sets TIERSERVE_PORT to this where a Service is called tierserve
        given = ""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"{error} (from {variable})" if text is given else error) from None

    about = f"{about} (default: {unset if default is None else default})"
    options.setdefault("metavar", getattr(parse, "metavar", None))
    parser.add_argument(flag, type=checked, default=given or default, help=about, **options)


class OneOf:
    def __init__(self, *choices: str) -> None:
        self._choices = choices
        self.metavar = "|".join(choices)

    def __call__(self, text: str) -> str:
        if text.lower() not in self._choices:
            raise ArgumentTypeError(f"expected one of {', '.join(self._choices)}, not {text!r}")
        return text.lower()


class Number:
    def __init__(self, kind: type[int | float], least: float, most: float = math.inf, metavar: str = "N") -> None:
        self._kind, self._least, self._most = kind, least, most
        self.metavar = metavar

    def __call__(self, text: str) -> float:
        try:
            value = self._kind(text)
        except ValueError:
            value = math.nan
        if not (self._least <= value <= self._most and math.isfinite(value)):
            span = f"from {self._least} to {self._most}" if self._most < math.inf else f"of {self._least} or more"
            raise ArgumentTypeError(f"expected a {'whole ' * (self._kind is int)}number {span}, not {text!r}")
        return value


def switch(parser: argparse._ActionsContainer, flag: str, about: str) -> None:
    """Off unless given. Its variable takes true or false."""
    on = os.environ.get(_variable(flag), "").strip().lower() in ("1", "true", "yes", "on")
    parser.add_argument(flag, action="store_true", default=on, help=f"{about} (default: off)")


class _Models(argparse.Action):
    """Takes TIERSERVE_MODEL where the command names no model. It holds one model, or a JSON list."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, *_: Any) -> None:
        setattr(args, self.dest, values or self._from_environment())

    def _from_environment(self) -> list[str]:
        given = os.environ.get("TIERSERVE_MODEL", "").strip()
        if not given.startswith("[") or Path(given).is_dir():
            return [given] if given else []
        try:
            models = json.loads(given)
        except ValueError:
            models = None
        if not (isinstance(models, list) and all(isinstance(model, str) for model in models)):
            example = '["OWNER/SMALL", "OWNER/LARGE:int8"]'
            raise argparse.ArgumentError(self, f"expected a JSON list such as {example} (from TIERSERVE_MODEL)")
        return models


def add_engine_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The models arrive as the list `args.models`, which is empty for the bundled supernet."""
    parser.add_argument("models", action=_Models, nargs="*", default=[], metavar="MODEL[:DTYPE]", help=MODELS_HELP)

    group = parser.add_argument_group("model and engine")
    setting(group, "--revision", "the branch, tag or commit of each repository", unset="main")
    setting(group, "--tokenizer", "a tokenizer.json, a folder or a repository id", unset="the top model's own")
    for name, about in {
        "device": "where the model runs; auto takes a GPU if there is one",
        "backend": "which kernels run it; auto is native on a CPU and triton on CUDA",
        "dtype": "how the weights are held, where a model names no DTYPE; auto is bfloat16",
        "rope_rounding": "the precision of the rotary table in training; auto is the model's own setting",
    }.items():
        choices = OneOf(*get_args(get_type_hints(EngineConfig)[name]))
        setting(group, f"--{name.replace('_', '-')}", about, choices, default="auto")
    setting(group, "--threads", "CPU threads", Number(int, 1, 1024), unset="what the CPU quota allows")
    megabytes = Number(float, 0.001, metavar="MB")
    setting(group, "--kv-cache-mb", "the KV pool", megabytes, unset="sized from the model and the free memory")
    return group


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how requests are read")
    for name, about in {
        "sampling_defaults": "for fields that a request leaves out: generation_config.json's values, or OpenAI's",
        "special_tokens_in_messages": "how a special token's name in a message is read; tokens lets it forge a turn",
    }.items():
        choices = OneOf(*get_args(get_type_hints(InputSettings)[name]))
        setting(group, f"--{name.replace('_', '-')}", about, choices, default=getattr(InputSettings, name))
