"""The page of settings, which has each field's default and its docstring."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from flows.config import RunConfig
from flows.config.generator import PLACE
from flows.config.settings import STRICT
from models.generators import FAMILIES, family_named

_INTRODUCTION = """\
# Settings

Each key goes in a YAML file or in `--set KEY=VALUE`, and its value is
[read by its type](training.md#how-values-are-read). A recipe has values of its own in place of
these defaults. `make docs` writes this page from the code.
"""


def settings_page(docs: Path) -> str:
    schema = RunConfig.model_json_schema()
    lines = _section("", schema, RunConfig().model_dump(mode="json"), schema["$defs"], {})
    text = "\n".join([_INTRODUCTION, *lines])
    # A docstring links to a page by its name alone, whichever folder of the manual has it.
    places = {page.name: f"../{page.parent.name}/{page.name}" for page in docs.glob("*/*.md")}
    return re.sub(r"(?<=\]\()[\w-]+\.md", lambda link: places.get(link[0], link[0]), text)


def _section(
    prefix: str,
    group: dict[str, Any],
    defaults: dict[str, Any],
    definitions: dict[str, Any],
    seen: dict[str, str],
) -> Iterator[str]:
    entries = group["properties"].items()
    rows = [_row(prefix + name, e, defaults[name]) for name, e in entries if "$ref" not in e]
    if rows:
        yield from ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    for name, entry in entries:
        if kind := entry.get("$ref", "").rpartition("/")[2]:
            key = prefix + name
            yield from [f"{'#' * (2 + key.count('.'))} `{key}`", "", entry["description"], ""]
            if key == PLACE:
                yield from _families()
            elif seen.setdefault(kind, key) == key:
                yield from _section(f"{key}.", definitions[kind], defaults[name], definitions, seen)
            else:
                yield from [f"It has the same keys as `{seen[kind]}`.", ""]


def _families() -> Iterator[str]:
    """List each setting of a generator once, with the families that have it."""
    rows: dict[str, tuple[str, list[str]]] = {}
    for name in FAMILIES:
        # pydantic reads a field's docstring only in the class that declares it.
        classes = family_named(name).config_class.__mro__[-2::-1]
        seen = set()
        for cls in classes:
            wrapper = pydantic.TypeAdapter(tuple[cls], config=STRICT)  # type: ignore[valid-type]
            entries = wrapper.json_schema()["$defs"][cls.__name__]["properties"]
            for key in [key for key in entries if key not in seen]:
                seen.add(key)
                row = _row(f"{PLACE}.{key}", entries[key], entries[key]["default"])
                rows.setdefault(key, (row, []))[1].append(f"`{name}`")
    yield from ["| Key | Default | Meaning | Types |", "|---|---|---|---|"]
    yield from (f"{row} {', '.join(names)} |" for row, names in rows.values())
    yield ""


def _row(key: str, entry: dict[str, Any], default: Any) -> str:
    meaning = " ".join(entry["description"].split()).replace("|", "\\|")
    if choices := entry.get("enum"):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    shown = default if isinstance(default, str) else json.dumps(default)
    return f"| `{key}` | `{shown}` | {meaning} |"
