"""Making a record from a row of named fields: finding the image, the captions and the group."""

import contextlib
import functools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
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
_ASSISTANT_ROLES = ("gpt", "assistant")
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8")
# Brackets, headings, lists, paragraphs, or a sentence that goes on in the next line.
_PROSE = re.compile(
    r"(?m)^\s*([{\[#*•-]|\d+\. |[A-Z][\w ]{,24}:)|[,:{]\s*\n|\n\s*\n|^[A-Z].*\w ?\n[a-z]"
)
# A terminal's colour codes, control characters, halves of surrogate pairs, and byte order marks.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff\ufeff]")


def to_record(
    where: str,
    image: bytes | SourceFile,
    fields: Mapping[str, Any],
    config: DataConfig,
    name: str | None = None,
    split: int = 0,
) -> Record | Reject:
    """Make a record with the captions and the group that the settings find among the fields."""
    try:
        captions = _captions_if_any(fields, config)
        groups = texts(_get(fields, config.group_column)) if config.group_column else ()
    except _NoCaptionError as error:
        return Reject(where, NO_CAPTION, f"{error}; {describe(fields)}")
    except TextError as error:
        return Reject(where, MALFORMED, str(error))
    return Record(where, image, captions, next(iter(groups), None), name, fields, split)


def uncaptioned(image: SourceFile, config: DataConfig) -> Record:
    """Make the record of an image that has no caption, for settings that take such images."""
    return Record(image.name, image, _stand_in(config))


def caption_lines(
    text: str, metadata: Callable[[], list[Any]], config: DataConfig
) -> tuple[list[str], int]:
    """Split a caption file's text into captions, and return them with their `Record.split`.

    Each line is a caption, unless the settings say otherwise or a JSON file beside it has the whole
    text as one value. `metadata` reads those files, and is called only if that matters.
    """
    text = re.sub(r"\r\n?", "\n", text).strip()
    if "\n" not in text or config.caption_per_line is False:
        return [text], 0
    with contextlib.suppress(ValueError, AttributeError, OSError, RecursionError):
        stated = texts([list(each.values()) for each in metadata()])
        if config.caption_per_line is None and set(texts(text)) <= set(stated):
            return [text], 0
    return text.split("\n"), 2 if _PROSE.search(text) else 1


def image_field(names: Iterable[str], config: DataConfig) -> str | None:
    """Return the one of `names` that the settings or custom give to the image."""
    return _find(tuple(names), (config.image_column,) if config.image_column else IMAGE_FIELDS)


def binary_image_field(
    binary: Mapping[str, bytes], config: DataConfig, declared: Sequence[str] = ()
) -> str | None:
    """Return the field of a packed record that holds the image file's bytes.

    Names alone would not do, since a `filename` can be bytes too. Fields that the format has
    `declared` to be images, or that start as an image file does, are therefore preferred.
    """
    if config.image_column:
        return image_field(binary, config)
    likely = [*declared, *(name for name in binary if binary[name].startswith(_IMAGE_SIGNATURES))]
    if likely:
        return image_field(likely, config) or likely[0]
    return "image" if "image" in binary else image_field(binary, config)


def caption_field(names: Iterable[str], config: DataConfig) -> str | None:
    """Return the one of `names` that the settings or custom give to the caption."""
    wanted = (config.caption_column,) if config.caption_column else CAPTION_FIELDS
    return _find(tuple(names), wanted)


def with_alternatives(caption: Any, captions: Any, config: DataConfig) -> tuple[str, ...]:
    """Return all of an image's captions, or only the main one if it is not the first of them.

    Our writers store both. If they disagree, someone has edited the main caption since.
    """
    main = texts(caption, config.encoding)
    every = texts(captions, config.encoding)
    return every if every[: len(main)] == main else main


def describe(names: Iterable[str]) -> str:
    """List a row's fields for an error message."""
    return "the fields are " + (", ".join(str(name)[:40] for name in list(names)[:30]) or "none")


def canonical(name: str) -> str:
    """Drop a name's case, spaces and punctuation, so that "Image Path" equals "image_path"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def texts(value: Any, encoding: str | None = None) -> tuple[str, ...]:
    """Return the distinct, tidied texts in a string, bytes, a number, a conversation or a list."""
    if isinstance(value, bytes):
        value = decode(value, "a field", encoding, "data.encoding")
    if isinstance(value, str):
        text = " ".join(_UNPRINTABLE.sub("", value).split())
        return (unicodedata.normalize("NFC", text),) if text else ()
    if isinstance(value, list | tuple):
        turns = [each for each in value if type(each) is dict and each.keys() & {"from", "role"}]
        answers = [each for each in turns if each.get("from", each.get("role")) in _ASSISTANT_ROLES]
        found = answers[:1] if turns else value  # Later answers are to questions of detail.
        return tuple(dict.fromkeys(text for each in found for text in texts(each, encoding)))
    if isinstance(value, Mapping):  # Such as [{"raw": "a cat", "tokens": [...]}, ...]
        name = _find(tuple(value), (*CAPTION_FIELDS, "raw", "value", "content"))
        return texts(value.get(name), encoding)
    if value is None or value != value:  # Tables mark an empty cell with NaN.
        return ()
    return texts(str(value))


class _NoCaptionError(Exception):
    """A row has no caption. The message says why."""


class _UnreadCaptionError(_NoCaptionError):
    """A row may have a caption that the settings do not lead to, so a trigger must not hide it."""


def _stand_in(config: DataConfig) -> tuple[str, ...]:
    """Return the captions of an image without any: none if curation is to write them."""
    return () if config.keep_uncaptioned else (config.with_trigger(""),)


def _captions_if_any(fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    """Return a row's captions. It may have none only if the settings keep such rows."""
    try:
        captions = _captions(fields, config)
    except _NoCaptionError as error:
        is_unread = isinstance(error, _UnreadCaptionError)
        if config.keep_uncaptioned or (config.trigger and not is_unread):
            return _stand_in(config)
        raise
    return tuple(dict.fromkeys(map(config.with_trigger, captions)))


def _captions(fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    """Return captions from the template, or else a caption's field, or else a label in words."""
    template = config.caption_template
    field = caption_field(fields, config)
    if template and not (field and _is_for_other_data(template, fields, config)):
        return _fill_template(template, fields, config)
    if field is not None:
        if captions := texts(fields[field], config.encoding):
            return captions
        raise _NoCaptionError(f"{field} is empty")
    if config.caption_column:
        raise _UnreadCaptionError(f"there is no {config.caption_column}")
    label = _get(fields, "label")
    if isinstance(label, str | list) and not all(each.isdigit() for each in texts(label)):
        return _fill_template(LABEL_TEMPLATE, fields, config)
    raise _UnreadCaptionError("no field has a caption's usual name")


def _is_for_other_data(template: str, fields: Mapping[str, Any], config: DataConfig) -> bool:
    """Return whether a template is meant for class folders, and not for this row.

    One recipe serves both kinds of data, so such a template leaves a row's own captions alone. With
    a single source, though, a `{name}` that its table lacks is more likely a mistake.
    """
    has_several = isinstance(config.source, tuple) and len(config.source) > 1
    names = _template_names(template)
    return names <= (_FOLDER_FIELDS if has_several else {"label"}) and any(
        _find(tuple(fields), (name,)) is None for name in names
    )


def _fill_template(template: str, fields: Mapping[str, Any], config: DataConfig) -> tuple[str, ...]:
    """Make a caption from a template, of whose fields at least one must have some text."""
    caption = ""
    values = []
    for literal, name in _parse_template(template):
        caption += literal
        if name is not None:
            value = _get(fields, name, default=...)
            if value is ...:
                raise _UnreadCaptionError(f"the template needs {name}")
            values.append(", ".join(texts(value, config.encoding)))
            caption += values[-1]
    captions = texts(caption)
    if not captions or (values and not any(values)):
        raise _NoCaptionError("the template's fields are empty")
    return captions


@functools.cache
def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Split a template into pairs of literal text and the name that follows it.

    We fill the names in ourselves, since `str.format` would also follow attributes and indexes.
    """
    try:
        return [(literal, name) for literal, name, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise UserError(
            f"data.caption_template is {template!r}: {error}. Put each column's name in braces, "
            "and double any other brace."
        ) from None


def _template_names(template: str) -> set[str]:
    return {name for _, name in _parse_template(template) if name is not None}


def _get(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Return a field's value, however its name is spelled."""
    found = _find(tuple(fields), _LABEL_FIELDS if name == "label" else (name,))
    return default if found is None else fields[found]


@functools.lru_cache(maxsize=1024)
def _find(names: tuple[str, ...], wanted: tuple[str, ...]) -> Any:
    """Return the name that matches the earliest of `wanted`, exactly or in canonical form."""
    for each in wanted:
        if each in names:
            return each
        for name in names:
            if canonical(name) == canonical(each) != "":
                return name
    return None
