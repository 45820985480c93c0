"""Reads recipes from presets, TOML files and the command line, and checks every key and value."""

import tomllib
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from tierserve.model.config import COUNT, Rule, checked, one_of
from tierserve_train.config import TABLE, Config, ConfigError

Table = dict[str, Any]
Section = TypeVar("Section")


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
        length = length.scaled(**checked({"steps": asked["steps"]}, {"steps": COUNT}, "setting", "schedule."))
    config = parse(Config, merge(base, {"schedule": vars(length)}, changes))
    return replace(config, schedule=config.schedule.scaled(steps)) if steps else config


def parse(section: type[Section], table: Mapping[str, Any], prefix: str = "") -> Section:
    hints = get_type_hints(section, include_extras=True)
    rules = {key: _rule(hint, f"{prefix}{key}.") for key, hint in hints.items()}
    return section(**checked(table, rules, "setting", prefix))


def _rule(hint: Any, prefix: str) -> Rule:
    if isinstance(hint, type) and is_dataclass(hint):
        return TABLE._replace(read=lambda table: parse(hint, table, prefix))
    if get_origin(hint) is Literal:
        return one_of(*get_args(hint))
    if get_origin(hint) is Annotated:
        annotation: Rule = get_args(hint)[1]
        return annotation
    rule = _rule(get_args(hint)[0], prefix)  # what is left is X | None
    return Rule(
        rule.wanted,
        lambda value: value is None or rule.holds(value),
        lambda value: None if value is None else rule.read(value),
    )
