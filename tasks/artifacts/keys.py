"""Which settings belong in a stage's key, and settings to and from JSON.

A setting is in a key only while it differs from its default, so adding one changes no key. A
default must therefore never change, unless the stage's version does too.
"""

import dataclasses
import typing
from typing import Any, TypeVar

from models.config import GeneratorConfig
from models.generators import family_named
from tasks.artifacts.migrations.released_keys import always_keyed

Settings = TypeVar("Settings")

UNKEYED: dict[str, Any] = {"key": "never"}
"""Field metadata for a setting that does not change the result."""


def keyed_with(other: str) -> dict[str, Any]:
    """Field metadata for a setting that changes the result only while `other` is set."""
    return UNKEYED | {"key with": other}


def keyed(settings: Any) -> dict[str, Any]:
    """Return the values in a nest of dataclasses that decide a stage's result."""
    values = always_keyed(type(settings))
    for field in dataclasses.fields(settings):
        other = field.metadata.get("key with")
        value = _plain(getattr(settings, field.name))
        if "key" in field.metadata and not (other and getattr(settings, other)):
            values.pop(field.name, None)
        elif field.name in values or value != _plain(_default(type(settings), field.name)):
            values[field.name] = value
    return values


def _default(cls: type, name: str) -> Any:
    """Return the default that the setting was first declared with, which subclasses may change."""
    declared = (getattr(each, "__dataclass_fields__", {}).get(name) for each in cls.__mro__[::-1])
    field = next(filter(None, declared))
    return field.default_factory() if callable(field.default_factory) else field.default


def _plain(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # 1 and 1.0 are the same setting.
        return int(value)
    if isinstance(value, (list, tuple)):  # JSON makes them alike too.
        return [keyed(each) if dataclasses.is_dataclass(each) else each for each in value]
    return keyed(value) if dataclasses.is_dataclass(value) else value


def from_json(cls: type[Settings], values: dict[str, Any]) -> Settings:
    """Undo `dataclasses.asdict` on settings that were validated before they were stored."""
    if cls is GeneratorConfig:
        cls = family_named(values.get("type", GeneratorConfig.type)).config_class
    types = typing.get_type_hints(cls)
    return cls(**{name: _typed(types[name], v) for name, v in values.items() if name in types})


def _typed(hint: Any, value: Any) -> Any:
    """A group of settings may be optional, or one of a list."""
    group: Any = next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None)
    if group is None or value is None:
        return value
    return (
        from_json(group, value)
        if isinstance(value, dict)
        else tuple(_typed(group, v) for v in value)
    )
