"""From a row of named fields to a record: which field is the image, and what is the caption."""

import contextlib
import functools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from infra.errors import UserError
from infra.text import TextError, decode
from tasks.data.config import DataConfig
from tasks.data.sources.base import MALFORMED, NO_CAPTION, Record, Reject, SourceFile

# In order of preference, and in the form that `canonical` gives.
IMAGE_FIELDS = (
    *("imagepath", "filename", "image", "imagefile", "imagefilename", "imagename", "filepath"),
    *("imgpath", "img", "jpg", "jpeg", "png", "webp", "file", "path", "photo", "picture"),
    *("imageurl", "url", "images", "targetimage", "target"),
)
CAPTION_FIELDS = (
    *("caption", "captions", "text", "txt", "prompt", "description", "sentences", "sentence"),
    *("alttext", "alt", "comment", "title", "conversations", "messages"),
)
LABEL_TEMPLATE = "a photo of a {label}"

_LABEL_FIELDS = ("label", "labels", "class")
_FOLDER_FIELDS = {"label", "name", "folder"}
_ANSWERERS = ("gpt", "assistant")
# Brackets, headings, lists, paragraphs, or a sentence that goes on in the next line.
_PROSE = re.compile(
    r"(?m)^\s*([{\[#*•-]|\d+\. |[A-Z][\w ]{,24}:)|[,:{]\s*\n|\n\s*\n|^[A-Z].*\w ?\n[a-z]"
)
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff\ufeff]")


def to_record(
    where: str,
    image: bytes | SourceFile,
    fields: Mapping[str, Any],
    config: DataConfig,
    name: str | None = None,
    split: int = 0,
) -> Record | Reject:
    """A record with the captions and the group that the settings find among the fields."""
    try:
        captions = (_captions_if_any if config.keep_uncaptioned else _captions)(fields, config)
        groups = texts(_get(fields, config.group_column)) if config.group_column else ()
    except _NoCaptionError as error:
        return Reject(where, NO_CAPTION, f"{error}; {describe(fields)}")
    except TextError as error:
        return Reject(where, MALFORMED, str(error))
    return Record(where, image, captions, next(iter(groups), None), name, fields, split)


def caption_lines(
    text: str, metadata: Callable[[], list[Any]], config: DataConfig
) -> tuple[list[str], int]:
    """A text file's captions and their `Record.split`. `metadata` gives the JSON beside it."""
    text = re.sub(r"\r\n?", "\n", text).strip()
    if "\n" not in text or config.caption_per_line is False:
        return [text], 0
    with contextlib.suppress(ValueError, AttributeError, OSError, RecursionError):
        stated = texts([list(each.values()) for each in metadata()])
        if config.caption_per_line is None and set(texts(text)) <= set(stated):
            return [text], 0
    return text.split("\n"), 1 + bool(_PROSE.search(text))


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


def texts(value: Any, encoding: str | None = None) -> tuple[str, ...]:
    """The distinct texts in a value: a string, bytes, a number, a conversation, or a list."""
    if isinstance(value, bytes):
        value = decode(value, "a field", encoding, "data.encoding")
    if isinstance(value, str):
        text = " ".join(_UNPRINTABLE.sub("", value).split())
        return (unicodedata.normalize("NFC", text),) if text else ()
    if isinstance(value, list | tuple):
        turns = [each for each in value if type(each) is dict and each.keys() & {"from", "role"}]
        answers = [each for each in turns if each.get("from", each.get("role")) in _ANSWERERS]
        found = answers[:1] if turns else value  # Later answers are to questions of detail.
        return tuple(dict.fromkeys(text for each in found for text in texts(each, encoding)))
    if isinstance(value, Mapping):  # Such as [{"raw": "a cat", "tokens": [...]}, ...]
        name = _find(tuple(value), (*CAPTION_FIELDS, "raw", "value", "content"))
        return texts(value.get(name), encoding)
    if value is None or value != value:  # Tables mark an empty cell with NaN.
        return ()
    return texts(str(value))


class _NoCaptionError(Exception):
    pass


def _captions_if_any(fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    try:
        return _captions(fields, config)
    except _NoCaptionError:
        return ()


def _captions(fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    template = config.caption_template
    field = caption_field(fields, config)
    if template and not (field and _is_for_other_data(template, fields, config)):
        return _fill(template, fields, config)
    if field is not None:
        if captions := texts(fields[field], config.encoding):
            return captions
        raise _NoCaptionError(f"{field} is empty")
    if config.caption_column:
        raise _NoCaptionError(f"there is no {config.caption_column}")
    label = _get(fields, "label")
    if isinstance(label, str | list) and not all(each.isdigit() for each in texts(label)):
        return _fill(LABEL_TEMPLATE, fields, config)
    raise _NoCaptionError("no field has a caption's usual name")


def _is_for_other_data(template: str, fields: Mapping[str, Any], config: DataConfig) -> bool:
    """One recipe serves both kinds of data: a template for class folders leaves captions alone.

    With a single source, a `{name}` that its table lacks is more likely a mistake.
    """
    has_several = isinstance(config.source, tuple) and len(config.source) > 1
    names = _names(template)
    return names <= (_FOLDER_FIELDS if has_several else {"label"}) and any(
        _find(tuple(fields), (name,)) is None for name in names
    )


def _fill(template: str, fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    pieces = []
    any_filled = not _names(template)
    for literal, name in _parse(template):
        pieces.append(literal)
        if name is not None:
            if (found := _get(fields, name, ...)) is ...:
                raise _NoCaptionError(f"the template needs {name}")
            pieces.append(value := ", ".join(texts(found, config.encoding)))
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


def _get(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    found = _find(tuple(fields), _LABEL_FIELDS if name == "label" else (name,))
    return default if found is None else fields[found]


@functools.lru_cache(maxsize=1024)
def _find(names: tuple[str, ...], wanted: tuple[str, ...]) -> Any:
    for each in wanted:
        if each in names:
            return each
        for name in names:
            if canonical(name) == canonical(each) != "":
                return name
    return None
