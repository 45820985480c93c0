"""Jinja with the settings and helpers that chat templates on the Hugging Face Hub are written for."""

import json
import os
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tierserve.text.sandbox import OverLimit, Sandbox, resource_limits

Compile = Callable[[str], Template]

COMPILE_SECONDS = 1.0
MAX_RENDER_SECONDS = 10.0
# The limits on one render: a base amount, and an amount for each character of its variables.
RENDER_SECONDS = 0.1, 1e-5
RENDER_MEMORY = 64 * 2**20, 32
RENDER_OUTPUT = 2**17, 16


def render_template(source: str, variables: Mapping[str, Any], now: datetime) -> str:
    """A checkpoint's template is untrusted code. Jinja's sandbox keeps it from Python, and ours bounds its work.

    Raises OverLimit, or TemplateError for whatever else goes wrong in the template.
    """
    return _sandbox().run(partial(_render, source, variables, now))


@cache
def _sandbox() -> Sandbox[Compile]:
    return Sandbox(_compiler)


os.register_at_fork(after_in_child=_sandbox.cache_clear)  # or two processes would read each other's prompts


def _compiler() -> Compile:
    return lru_cache(maxsize=16)(_compile)


def _render(source: str, variables: Mapping[str, Any], now: datetime, compile: Compile) -> str:
    try:
        template, size = compile(source), len(repr(variables))
        seconds, memory, output = (base + size * more for base, more in (RENDER_SECONDS, RENDER_MEMORY, RENDER_OUTPUT))
        with resource_limits(min(seconds, MAX_RENDER_SECONDS), int(memory)):
            text = template.render({**variables, "strftime_now": lambda format: now.strftime(format)})
    except MemoryError:
        raise
    except Exception as error:  # a template can raise whatever its expressions can
        raise TemplateError(str(error)[:200]) from None
    if len(text) > output:
        raise OverLimit
    return text


@resource_limits(COMPILE_SECONDS, RENDER_MEMORY[0])  # Jinja works out constant expressions here
def _compile(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    return sandbox.from_string(source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. In a prompt it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys. The arguments are in transformers' order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
