"""From a row of named fields to a record: which field is the image, and what is the caption."""

import functools
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.sources.base import NO_CAPTION, Record, Reject, SourceFile

# In order of preference, and in the form that `canonical` gives.
IMAGE_FIELDS = (
    *("imagepath", "filename", "image", "imagefile", "imagefilename", "imagename", "filepath"),
    *("imgpath", "img", "jpg", "jpeg", "png", "webp", "file", "path", "photo", "picture"),
    *("imageurl", "url"),
)
CAPTION_FIELDS = (
    *("caption", "captions", "text", "txt", "prompt", "description", "sentences", "sentence"),
    *("alttext", "alt", "comment", "title"),
)
LABEL_TEMPLATE = "a photo of a {label}"

_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff\ufeff]")


def to_record(
    where: str,
    image: bytes | SourceFile,
    fields: Mapping[str, Any],
    config: DataConfig,
    name: str | None = None,
) -> Record | Reject:
    """A record with the captions and the group that the settings find among the fields."""
    try:
        captions = _captions(fields, config)
    except _NoCaptionError as error:
        return Reject(where, NO_CAPTION, f"{error}; {describe(fields)}")
    group = None
    if config.group_column:
        group = next(iter(texts(_get(fields, config.group_column))), None)
    return Record(where, image, captions, group, name, fields)


def image_field(names: Iterable[str], config: DataConfig) -> str | None:
    """The one of `names` that holds the image."""
    return _find(tuple(names), (config.image_column,) if config.image_column else IMAGE_FIELDS)


def caption_field(names: Iterable[str], config: DataConfig) -> str | None:
    """The one of `names` that holds the caption."""
    wanted = (config.caption_column,) if config.caption_column else CAPTION_FIELDS
    return _find(tuple(names), wanted)


def describe(names: Iterable[str]) -> str:
    return "the fields are " + (", ".join(str(name)[:40] for name in list(names)[:30]) or "none")


def canonical(name: str) -> str:
    """A field's name without case, spaces or punctuation: "Image Path" is "image_path"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def texts(value: Any) -> tuple[str, ...]:
    """The distinct texts in a value: a string, UTF-8, a number, or a list of those."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = " ".join(_UNPRINTABLE.sub("", value).split())
        return (unicodedata.normalize("NFC", text),) if text else ()
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(text for each in value for text in texts(each)))
    if isinstance(value, Mapping):  # Such as [{"raw": "a cat", "tokens": [...]}, ...]
        return texts(value.get(_find(tuple(value), (*CAPTION_FIELDS, "raw"))))
    if value is None or value != value:  # Tables mark an empty cell with NaN.
        return ()
    return texts(str(value))


class _NoCaptionError(Exception):
    pass


def _captions(fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    template, field = config.caption_template, caption_field(fields, config)
    labelled = _find(tuple(fields), ("label",)) is not None
    # One recipe serves both kinds of data: a template for class labels leaves captions alone.
    if template and not (field and not labelled and _names(template) == {"label"}):
        return _fill(template, fields)
    if field is not None:
        if captions := texts(fields[field]):
            return captions
        raise _NoCaptionError(f"{field} is empty")
    if config.caption_column:
        raise _NoCaptionError(f"there is no {config.caption_column}")
    if isinstance(label := _get(fields, "label"), str) and not label.strip().isdigit():
        return _fill(LABEL_TEMPLATE, fields)
    raise _NoCaptionError("no field has a caption's usual name")


def _fill(template: str, fields: Mapping[str, Any]) -> tuple[str, ...]:
    pieces, any_filled = [], not _names(template)
    for literal, name in _parse(template):
        pieces.append(literal)
        if name is not None:
            if _find(tuple(fields), (name,)) is None:
                raise _NoCaptionError(f"the template needs {name}")
            pieces.append(value := ", ".join(texts(_get(fields, name))))
            any_filled |= bool(value)
    if any_filled and (captions := texts("".join(pieces))):
        return captions
    raise _NoCaptionError("the template's fields are empty")


@functools.cache
def _parse(template: str) -> list[tuple[str, str | None]]:
    """Only names are filled in: `str.format` would also follow attributes and indexes."""
    try:
        return [(literal, name) for literal, name, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise UserError(
            f"data.caption_template is {template!r}: {error}. Put each column's name in braces, "
            "and double any other brace."
        ) from None


def _names(template: str) -> set[str]:
    return {name for _, name in _parse(template) if name is not None}


def _get(fields: Mapping[str, Any], name: str) -> Any:
    found = _find(tuple(fields), (name,))
    return None if found is None else fields[found]


@functools.lru_cache(maxsize=1024)
def _find(names: tuple[str, ...], wanted: tuple[str, ...]) -> Any:
    for each in wanted:
        if each in names:
            return each
        for name in names:
            if canonical(name) == canonical(each) != "":
                return name
    return None
