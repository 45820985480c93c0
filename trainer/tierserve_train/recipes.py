"""Reads recipes from presets, TOML files and the command line, and checks every key and value."""

import tomllib
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tierserve_train.config import Config, ConfigError, Schedule

Table = dict[str, Any]
Section = TypeVar("Section")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", dict: "a table"}


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None


def read_setting(setting: str) -> Table:
    """Turns `optim.lr=0.01` into a table. A value that is not TOML is a bare string."""
    key, equals, text = setting.partition("=")
    if not equals:
        raise ConfigError(f"{setting!r} is not a setting: write KEY=VALUE, such as optim.lr=0.004.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    return nested(key, value)


def nested(key: str, value: Any) -> Table:
    *tables, name = key.strip().split(".")
    table = {name: value}
    for name in reversed(tables):
        table = {name: table}
    return table


def merge(*tables: Mapping[str, Any]) -> Table:
    """Later tables win, key by key."""
    merged: Table = {}
    for table in tables:
        for key, value in table.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def build_config(base: Mapping[str, Any], changes: Mapping[str, Any], steps: int | None = None) -> Config:
    """`base` with `changes` on top. Marks of the schedule that `changes` leaves alone scale with its length."""
    length = parse(Config, {"schedule": base.get("schedule", {})}).schedule
    asked = changes.get("schedule")
    if isinstance(asked, Mapping) and "steps" in asked:
        length = length.scaled(_value(get_type_hints(Schedule, include_extras=True)["steps"], asked["steps"], "steps"))
    config = parse(Config, merge(base, {"schedule": vars(length)}, changes))
    return replace(config, schedule=config.schedule.scaled(steps)) if steps else config


def parse(section: type[Section], table: Any, name: str = "") -> Section:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{name} must be a table, such as [{name}], not {table!r}.")
    hints, prefix = get_type_hints(section, include_extras=True), f"{name}." if name else ""
    for key in table:
        if key not in hints:
            raise ConfigError(f"Unknown setting {prefix + key!r}: use one of {', '.join(prefix + k for k in hints)}.")
    return section(**{key: _value(hints[key], value, prefix + key) for key, value in table.items()})


def _value(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        return parse(hint, value, name)
    if origin in (Union, UnionType):
        return None if value is None else _value(arguments[0], value, name)
    if origin is Annotated:
        number, (low, high) = _value(arguments[0], value, name), arguments[1]
        if not low <= number <= high:
            floor = "above 0" if 0 < low < 1 else f"{low} or more"
            raise ConfigError(f"{name} must be {floor} and at most {high:g}, not {value!r}.")
        return number
    if origin is Literal:
        if value not in arguments:
            raise ConfigError(f"{name} must be one of {', '.join(arguments)}, not {value!r}.")
        return value
    if origin is tuple:
        any_length = arguments[-1] is ...
        if not isinstance(value, list | tuple) or not (any_length or len(value) == len(arguments)):
            raise ConfigError(f"{name} must be a list{'' if any_length else f' of {len(arguments)}'}, not {value!r}.")
        return tuple(_value(arguments[0], item, name) for item in value)
    if type(value) is not origin and not (origin is float and type(value) is int):
        raise ConfigError(f"{name} must be {_KINDS[origin]}, not {value!r}.")
    return origin(value)
