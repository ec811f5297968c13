"""Reading what was typed as the type of its setting, so that nothing is guessed from its looks."""

import contextlib
import dataclasses
import math
import re
import reprlib
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from flows.config import documents
from flows.config.documents import Entries, Parsed, Scalar
from infra.errors import UserError
from models.config import GeneratorConfig
from models.generators import families

SHORT = reprlib.Repr()
SHORT.maxstring = 200
SHORT.maxother = 200
SHORT.maxlevel = 2

QUOTED = r""""(?:\\.|[^"\\])*+"|'(?:''|[^'])*+'"""
"""The pattern of text in YAML's double or single quotes."""

_BOOL = pydantic.TypeAdapter(bool)
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 10.000 is ten thousand in much of Europe.
_NONE = type(None)


def hints_of(cls: Any) -> dict[str, Any]:
    """Return the type of each setting of a group. Any other type has no settings."""
    if cls is GeneratorConfig:
        classes = (family.config_class for family in families())
        return {
            name: hint for each in classes for name, hint in typing.get_type_hints(each).items()
        }
    if dataclasses.is_dataclass(cls):
        return typing.get_type_hints(cls)
    if isinstance(cls, type) and issubclass(cls, pydantic.BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return {}


def kinds_of(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the one type."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint) if is_union else (hint,)


def entry_type(hint: Any) -> Any:
    """Return the type of the entries if the setting takes a list of any length, or else None."""
    arguments = _list_arguments(hint)
    return arguments[0] if ... in arguments else None


def is_bracketed(text: str) -> bool:
    """Say whether text is meant as a list. `[a, b` is a mistyped one, but `[0-9]+` is none."""
    text = text.strip()
    return text.startswith("[") and (text.endswith("]") or "]" not in text)


def read_override(text: str, hint: Any, key: str) -> Any:
    """Read the VALUE of KEY=VALUE. Text is taken as typed, and only structure is parsed as YAML."""
    kinds = kinds_of(hint)
    is_list = bool(_list_arguments(hint)) and is_bracketed(text)
    if str in kinds and not is_list:
        return None if text == "null" else text
    if entry_type(hint) is str and not is_list and not re.fullmatch(QUOTED, text.strip()):
        if not text.strip():
            raise UserError(f"{key} has no value. Write [] for an empty list.")
        return [] if text == "null" else [text]
    value = documents.load_yaml(text, f"The value of {key}", is_file=False)
    if hints_of(hint) and isinstance(value, Scalar):
        raise UserError(f"{key} is a group of settings. Give one of them, as {key}.NAME=VALUE.")
    return read(value, hint, key)


def read(value: Parsed, hint: Any, key: str = "") -> Any:
    """Turn parsed YAML into plain values of the type `hint`. Ranges are checked later."""
    if isinstance(value, Scalar):
        return _read_scalar(value, hint, key)
    if isinstance(value, Entries):
        return _read_list(value, hint, key)
    hints = _settings_in(hint)
    if not hints:
        raise _refusal(value, hint, key)
    # A name that is no setting is kept, for validation to refuse with the nearest that is one.
    return {
        name: read(each, hints[name], f"{key}.{name}".lstrip(".")) if name in hints else each
        for name, each in value.items()
    }


def _read_list(entries: Entries, hint: Any, key: str) -> list[Any]:
    arguments = _list_arguments(hint)
    hints = [arguments[0]] * len(entries) if ... in arguments else arguments
    if not arguments or len(hints) != len(entries):
        raise _refusal(entries, hint, key)
    return [_read_entry(each, kind, key) for each, kind in zip(entries, hints, strict=True)]


def _read_entry(entry: Parsed, hint: Any, key: str) -> Any:
    if isinstance(entry, Scalar) and entry.text and str in kinds_of(hint):
        entry = dataclasses.replace(entry, is_quoted=True)  # An entry is never unset, even by null.
    return read(entry, hint, key)


def _read_scalar(scalar: Scalar, hint: Any, key: str) -> Any:
    kinds = kinds_of(hint)
    entry = entry_type(hint)
    text = scalar.text
    if scalar.doubt and str in (*kinds, entry):
        raise _error_at(scalar, f"{key} is ambiguous. {scalar.doubt}")
    if scalar.is_null:
        if _NONE in kinds:
            return None
        if entry is str:
            return []
        if hints_of(hint) and not text:  # A heading with everything under it commented out.
            return {}
        raise _refusal(scalar, hint, key)
    if str in kinds:
        # Where both are allowed, 3 and "3" give different keys, so a plain number stays one.
        is_integer = int in kinds and not scalar.is_quoted and _CANONICAL_INTEGER.fullmatch(text)
        return int(text) if is_integer else text
    may_be_several = scalar.spans_lines or ("," in text and not scalar.is_quoted)
    if entry in (str, int, float) and not may_be_several:
        return [_read_scalar(scalar, entry, key)]
    for kind in kinds:
        with contextlib.suppress(ValueError):
            return _convert(text, kind)
    raise _refusal(scalar, hint, key)


def _convert(text: str, kind: Any) -> Any:
    """Return `text` as a number, a truth value or a choice, or else raise ValueError."""
    if kind is bool:
        return _BOOL.validate_python(text)
    if kind is float:
        return _number(text)
    if kind is int:
        number = _number(text)
        if number != int(number) or _THOUSANDS.fullmatch(text):
            raise ValueError(text)
        return int(number)
    if typing.get_origin(kind) is typing.Literal:
        choices = typing.get_args(kind)
        choice = text if text in choices else _number(text)
        return choices[choices.index(choice)]
    raise ValueError(text)


def _number(text: str) -> int | float:
    """Read a number as Python writes it. A leading zero does not make it octal."""
    for base in (10, 0):
        with contextlib.suppress(ValueError):
            return int(text, base)
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def _list_arguments(hint: Any) -> tuple[Any, ...]:
    lists = (kind for kind in kinds_of(hint) if typing.get_origin(kind) is tuple)
    return typing.get_args(next(lists, None))


def _settings_in(hint: Any) -> Mapping[str, Any]:
    return next(filter(None, map(hints_of, kinds_of(hint))), {})


def _refusal(value: Parsed, hint: Any, key: str) -> UserError:
    """Say what the setting takes, and how to write what was probably meant."""
    kinds = kinds_of(hint)
    *others, last = (words for kind in kinds for words in _described(kind))
    takes = f"{', '.join(others)} or {last}" if others else last
    shown = SHORT.repr(value) if isinstance(value, Scalar) else SHORT.repr(value.copy())
    message = f"{key} cannot be {shown}. It takes {takes}."
    text = value.text if isinstance(value, Scalar) else ""
    if str in (*kinds, entry_type(hint)):
        message += " If it is one piece of text, put it in quotes."
    elif float in kinds and re.search("[:,]", text):
        message += " Write a fraction with a point, as in 1.5 for one and a half."
    elif int in kinds and re.search("[0-9][., ][0-9]{3}", text):
        message += " Write thousands without a separator."
    return _error_at(value, message)


def _error_at(value: Parsed, message: str) -> UserError:
    return UserError(f"{value.place}: {message}" if value.place else message)


def _described(kind: Any) -> Iterator[str]:
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        yield from map(repr, arguments)
    elif typing.get_origin(kind) is tuple:
        yield (
            "a list in brackets" if ... in arguments else f"a list of {len(arguments)} in brackets"
        )
    elif kind is bool:
        yield from ("true", "false")
    else:
        words = {str: "text", int: "a whole number", float: "a number", _NONE: "null"}
        yield words.get(kind, "settings, each as `name: value`")
