"""Validating settings, with KEY=VALUE overrides and errors that say what to change."""

import dataclasses
import difflib
import reprlib
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pydantic

from flows.config import documents
from infra.errors import UserError
from models.config import GeneratorConfig
from models.generators import families
from tasks.training.config import LENGTHS

Settings = TypeVar("Settings")

STRICT = pydantic.ConfigDict(
    extra="forbid",
    frozen=True,
    allow_inf_nan=False,
    coerce_numbers_to_str=True,
    use_attribute_docstrings=True,
)
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200
_SHORT.maxlevel = 2


def build(
    cls: type[Settings], values: Mapping[str, Any], overrides: Sequence[str] = (), place: str = ""
) -> Settings:
    """Validate a dataclass or a pydantic model from nested values, then overrides on top.

    `place` is the dotted key of the group, if it is a part of a larger config.
    """
    types_by_key = dict(fields(cls, f"{place}.")) | {place: cls} if place else dict(fields(cls))
    changes = parse(cls, overrides)
    try:
        # In a tuple, since pydantic takes no outside config for a bare dataclass.
        wrapped: Any = types.GenericAlias(tuple, cls)
        adapter = pydantic.TypeAdapter(wrapped, config=STRICT)
        return adapter.validate_python([merge(values, changes)])[0]
    except pydantic.ValidationError as error:
        # Report one error for each setting. Prefer one that names a key inside a list entry, since
        # it is the most specific.
        errors = sorted(error.errors(), key=_is_in_an_entry, reverse=True)
        problems = dict(_explain(each, types_by_key, place) for each in reversed(errors))
        raise UserError("\n".join(reversed(problems.values()))) from None


def parse(cls: type, overrides: Sequence[str]) -> dict[str, Any]:
    """Turn KEY=VALUE overrides into nested values, which are not yet validated."""
    types_by_key = dict(fields(cls))
    changes: dict[str, Any] = {}
    for override in filter(str.strip, overrides):  # A form may have an empty row.
        changes = merge(changes, _parse(override, types_by_key), lengths_replace=False)
    return changes


def merge(
    base: Mapping[str, Any], changes: Mapping[str, Any], lengths_replace: bool = True
) -> dict[str, Any]:
    """Lay `changes` over `base`.

    A new training length replaces those beneath it: the shortest length holds, so a recipe's
    steps would otherwise silently cut short the hours that a user asked for.
    """
    replaced = LENGTHS if lengths_replace and any(changes.get(name) for name in LENGTHS) else ()
    merged = {name: value for name, value in base.items() if name not in replaced}
    for name, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge(merged[name], value, lengths_replace) if nested else value
    return merged


def fields(cls: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the type of every setting and every group of settings."""
    if cls is GeneratorConfig:
        classes = (family.config_class for family in families())
        hints = {
            name: hint for each in classes for name, hint in typing.get_type_hints(each).items()
        }
    elif dataclasses.is_dataclass(cls):
        hints = typing.get_type_hints(cls)
    elif isinstance(cls, type) and issubclass(cls, pydantic.BaseModel):
        hints = {name: field.annotation for name, field in cls.model_fields.items()}
    else:
        return
    for name, hint in hints.items():
        yield prefix + name, hint
        for each in typing.get_args(hint) if type(None) in typing.get_args(hint) else [hint]:
            yield from fields(each, f"{prefix}{name}.")


def keys_of(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every value in a nest of mappings."""
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        yield from keys_of(value, f"{prefix}{name}.") if nested else [prefix + name]


def _parse(override: str, types_by_key: Mapping[str, Any]) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals:
        raise UserError(f"{override!r} should be KEY=VALUE, such as dalle.train.steps=2000.")
    documents.check_depth(key.count("."), f"The key {_SHORT.repr(key)}")
    hint = types_by_key.get(key)
    kinds = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    takes_list = any(typing.get_origin(kind) is tuple for kind in kinds)
    value: Any = text
    # Text such as "{colour} {title}" or "no" stays text where text is wanted.
    if str not in kinds or text == "null" or (takes_list and text.startswith("[")):
        value = documents.load_yaml(text, f"The value of {key}")
    if hint == tuple[str, ...] and isinstance(value, str):
        value = [value]
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _is_in_an_entry(error: Mapping[str, Any]) -> bool:
    """Say whether an error is about a group in a list, which pydantic locates by class and key."""
    return len(error["loc"]) > 2 and str(error["loc"][-2]).endswith("Config")


def _explain(
    error: Mapping[str, Any], types_by_key: Mapping[str, Any], place: str
) -> tuple[str, str]:
    """Return the setting that one of pydantic's errors is about, and a message for the user."""
    parts = [str(part) for part in (place, *error["loc"][1:]) if part != ""]
    key = ".".join(parts)
    entry = parts[-1] if _is_in_an_entry(error) else None
    is_unknown = error["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    if is_unknown and not entry:
        value = error["input"]
        while isinstance(value, Mapping) and len(value) == 1:
            ((name, value),) = value.items()
            key += f".{name}"
        same_name = [known for known in types_by_key if known.endswith(f".{key.split('.')[-1]}")]
        near = difflib.get_close_matches(key, types_by_key, 1, 0.8)
        near = near or difflib.get_close_matches(key, same_name or types_by_key, 1, 0)
        return key, f"There is no setting {key}. Did you mean {near[0]}?"
    while parts and ".".join(parts) not in types_by_key:  # Drop list indices and union branches.
        parts.pop()
    key = ".".join(parts)
    if entry:
        problem = "There is no such key" if is_unknown else error["msg"]
        return key, f"Check `{entry}` in an entry of {key}. {problem}."
    if error["type"] == "value_error":
        return key, f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return key, f"{key} cannot be {_SHORT.repr(error['input'])}. {error['msg']}."
