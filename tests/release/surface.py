"""All that programs may rely on, as lines of text. It runs unchanged on the release and on today's code."""

import argparse
import dataclasses
import inspect
import os
from importlib import import_module
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

PROTOCOL_METHODS = {"__init__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__", "__str__"}
PAGES = ["/", "/docs", "/health", "/ready", "/metrics", "/openapi.json"]


def python():
    for package in map(import_module, ["tierserve", "tierserve_client"]):
        for name in package.__all__:
            yield from _object(f"{package.__name__}.{name}", getattr(package, name))


def _object(name, value):
    yield name
    if not inspect.isclass(value):
        return
    yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception))
    for base in (base for base in value.__mro__ if base.__module__.startswith("tierserve")):
        fields = [field.name for field in dataclasses.fields(base)] if dataclasses.is_dataclass(base) else []
        for member in [*fields, *inspect.get_annotations(base), *vars(base)]:
            if not member.startswith("_") or member in PROTOCOL_METHODS:
                yield f"{name}.{member}"
                if inspect.isfunction(function := getattr(value, member, None)):
                    yield from _signature(f"{name}.{member}", function)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    needed = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name}{' is async and' * inspect.iscoroutinefunction(function)} needs {', '.join(needed)}"
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.name != "self":
            where = f" at {place}" if "POSITIONAL" in each.kind.name else ""
            yield f"{name}({'**' if each.kind is each.VAR_KEYWORD else each.name}{default}){where}"


def commands():
    server, trainer = import_module("tierserve.cli.main"), import_module("tierserve_train.cli")
    with mock.patch.object(os.environ, "get", side_effect=lambda _, default=None: default) as get:
        parsers = [server.build_parser(), trainer.parser()]
        parsers[0].parse_args(["serve"])
    yield from (f"${call.args[0]}" for call in get.call_args_list if "TIERSERVE" in call.args[0])
    for parser in parsers:
        yield from _parser(parser.prog, parser)


def _parser(command, parser):
    needed = [(each.option_strings or ["an argument"])[-1] for each in parser._actions if each.required]
    yield f"{command} needs {', '.join(sorted(needed)) or 'nothing'}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                yield from _parser(f"{command} {name}", below)
            continue
        for flag in action.option_strings or ["ARGUMENT"]:
            yield f"{command} {flag}{' VALUE' * bool(action.option_strings and action.nargs != 0)}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
            if action.nargs in ("+", "*"):
                yield f"{command} {flag} takes several"
            if action.default and action.default is not argparse.SUPPRESS:
                yield f"{command} {flag} is {action.default} by default"


def http(client):
    """`client` is an httpx client of a running server."""
    yield from (f"GET {page}" for page in PAGES if client.get(page).is_success)
    document = client.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            for verb, body in [("takes", operation.get("requestBody", {})), ("gives", operation["responses"]["200"])]:
                schema = body.get("content", {}).get("application/json", {}).get("schema", {})
                yield from _fields(f"{route} {verb} ", schema, document["components"]["schemas"])
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            yield f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"
            yield from (f"{family.name} {k}={v}" for k, v in sample.labels.items() if k in ("reason", "outcome"))


def _fields(name, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{name} = {value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else []))
    for other in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])]:
        yield from _fields(name, other, definitions)
    for field, own in schema.get("properties", {}).items():
        yield (path := name + field if name.endswith(" ") else f"{name}.{field}")
        yield from _fields(path, own, definitions)
