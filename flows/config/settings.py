"""Validating settings, with KEY=VALUE overrides and errors that say what to change."""

import difflib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pydantic

from flows.config.limits import check_depth
from flows.config.values import SHORT, entry_type, hints_of, is_bracketed, kinds_of, read_override
from infra.errors import UserError
from tasks.training.config import LENGTHS

Settings = TypeVar("Settings")

STRICT = pydantic.ConfigDict(
    extra="forbid",
    frozen=True,
    allow_inf_nan=False,
    coerce_numbers_to_str=True,
    use_attribute_docstrings=True,
)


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
    last_texts: dict[str, str] = {}
    for override in filter(str.strip, overrides):  # A form may have an empty row.
        key, text = split(override)
        hint = types_by_key.get(key, str)  # Validation refuses a key that is no setting.
        value = read_override(text, hint, key)
        if entry_type(hint) and value:
            _refuse_to_cancel(key, hint, last_texts.get(key), text)
            if isinstance(value, list) and not is_bracketed(text):
                value = [*(_find(changes, key) or []), *value]
        last_texts[key] = text
        for name in reversed(key.split(".")):
            value = {name: value}
        changes = merge(changes, value, lengths_replace=False)
    return changes


def split(override: str) -> tuple[str, str]:
    """Return the key and the text of KEY=VALUE or KEY = VALUE."""
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override!r} should be KEY=VALUE, such as dalle.train.steps=2000.")
    check_depth(key.count("."), f"The key {SHORT.repr(key)}")
    return key.strip(), text.lstrip() if key.endswith(" ") else text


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
    for name, hint in hints_of(cls).items():
        yield prefix + name, hint
        for kind in kinds_of(hint):
            yield from fields(kind, f"{prefix}{name}.")


def keys_of(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every value in a nest of mappings."""
    for name, value in values.items():
        nested = isinstance(value, Mapping)
        yield from keys_of(value, f"{prefix}{name}.") if nested else [prefix + name]


def _find(values: Any, key: str) -> Any:
    """Return what a nest of mappings has at a dotted key, or None."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values


def _refuse_to_cancel(key: str, hint: Any, earlier: str | None, text: str) -> None:
    """Refuse a second override of a list where it may be meant to add to the first or replace it.

    Single entries add up, and one whole list replaces another. A source on its own is both an
    entry and the whole value.
    """
    if earlier in (None, "null", text):
        return
    is_ambiguous = not is_bracketed(str(earlier)) if is_bracketed(text) else str in kinds_of(hint)
    if is_ambiguous:
        raise UserError(
            f"{key} is set to {earlier!r} and then to {text!r}. Set it once, to one list in "
            "brackets if you mean both."
        )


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
    return key, f"{key} cannot be {SHORT.repr(error['input'])}. {error['msg']}."
