"""Making a record from a row of named fields: finding the image, the captions and the group."""

import contextlib
import enum
import functools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from infra.errors import UserError
from infra.text import TextError, decode
from tasks.data.config import DataConfig
from tasks.data.sources import wording
from tasks.data.sources.base import MALFORMED, NO_CAPTION, Record, Reject, SourceFile, words_of

# In order of preference, and in the form that `canonical` gives.
IMAGE_FIELDS = (
    *("imagepath", "filename", "image", "imagefile", "imagefilename", "imagename", "filepath"),
    *("imgpath", "img", "jpg", "jpeg", "png", "webp", "file", "path", "photo", "picture"),
    *("imageurl", "url", "images", "targetimage", "target"),
    "captioning",  # Label Studio's template for captions calls the image so.
)
CAPTION_FIELDS = (
    *("caption", "captions", "text", "txt", "prompt", "description", "sentences", "sentence"),
    *("alttext", "alt", "comment", "title", "conversations", "messages"),
)
LABEL_TEMPLATE = "a photo of a {label}"

# These often hold something else, so they give way to a column such as `blip_caption`.
_TITLE_FIELDS = ("comment", "title")
_CAPTION_WORDS = {"caption", "captions", "prompt", "description", "desc"}
# With one of these words, a column's name is about a caption or an image's rights.
_OTHER_WORDS = {
    *("negative", "neg", "id", "length", "len", "count", "score", "has", "is", "model", "source"),
    *("language", "lang", "type", "style", "path", "file", "url", "hash", "embedding", "system"),
}
_CREDIT_WORDS = {
    *("author", "artist", "creator", "photographer", "owner", "credit", "credits"),
    *("attribution", "licence", "license", "copyright", "rights"),
}
_LABEL_FIELDS = ("label", "labels", "class")
_FOLDER_FIELDS = {"label", "name", "folder"}
_ASSISTANT_ROLES = ("gpt", "assistant")
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8")
# A terminal's colour codes, control characters, halves of surrogate pairs, and byte order marks.
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff\ufeff]")


class Standing(enum.IntEnum):
    """How good a source of captions a table is. Only the highest wins over caption files."""

    NOTHING = 0
    """Numbers, boxes, file names or credits."""
    LABELS = 1
    """Labels, or columns among which the user has yet to name the right one."""
    TITLES = 2
    CAPTIONS = 3


def to_record(
    where: str,
    image: bytes | SourceFile,
    fields: Mapping[str, Any],
    config: DataConfig,
    name: str | None = None,
    split: int = 0,
    row_hash: int = 0,
) -> Record | Reject:
    """Make a record with the captions and the group that the settings find among the fields."""
    try:
        captions = _captions_if_any(fields, config)
        groups = texts(_get(fields, config.group_column)) if config.group_column else ()
    except _NoCaptionError as error:
        return Reject(where, NO_CAPTION, f"{error}; {describe(fields)}")
    except _AmbiguousError as error:
        raise UserError(f"{where}: {error}") from None
    except TextError as error:
        return Reject(where, MALFORMED, str(error))
    return Record(where, image, captions, next(iter(groups), None), name, fields, split, row_hash)


def uncaptioned(image: SourceFile, config: DataConfig) -> Record:
    """Make the record of an image that has no caption, for settings that take such images."""
    return Record(image.name, image, _stand_in(config))


def caption_lines(
    text: str, metadata: Callable[[], list[Any]], config: DataConfig
) -> tuple[list[str], int]:
    """Split a caption file's text into captions, and return them with their `Record.split`.

    Lines that look like alternatives are a caption each, unless the settings say otherwise or a
    JSON file beside it has the whole text as one value. `metadata` reads those files, and is called
    only if that matters.
    """
    whole = re.sub(r"\r*\n|\r", "\n", text).strip()
    if wording.is_boxes(whole):
        return [], 0
    text = wording.without_settings(whole)
    if "\n" not in text or config.caption_per_line is False:
        return [text], 0
    if config.caption_per_line:
        return text.split("\n"), 1
    with contextlib.suppress(ValueError, AttributeError, OSError, RecursionError):
        stated = texts([list(each.values()) for each in metadata()])
        if set(texts(text)) <= set(stated):
            return [text], 0
    is_prompt = text != whole
    return ([text], 2) if is_prompt or wording.is_prose(text) else (text.split("\n"), 1)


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
    return next(iter(_caption_fields(tuple(names), config.caption_column)), None)


def row_standing(fields: Mapping[str, Any], config: DataConfig) -> Standing:
    """Say what a row has to offer as a caption."""
    if config.caption_template and not _is_for_other_data(config.caption_template, fields, config):
        with contextlib.suppress(_NoCaptionError):
            _fill_template(config.caption_template, fields, config)
            return Standing.CAPTIONS
        if not _template_names(config.caption_template) <= _FOLDER_FIELDS:
            return Standing.LABELS
    names = _caption_fields(tuple(fields), config.caption_column)
    if config.caption_column:
        return Standing.CAPTIONS if names else Standing.LABELS
    name = next((each for each in names if _is_worded(each, texts(fields[each]))), None)
    if name is None:
        has_words = _has_label(fields) or _fields_with_prose(fields)
        return Standing.LABELS if has_words else Standing.NOTHING
    has_credits = any(_CREDIT_WORDS.intersection(words_of(str(each))) for each in fields)
    is_a_credit = has_credits and canonical(name) == "description"
    return Standing.TITLES if is_a_credit or canonical(name) in _TITLE_FIELDS else Standing.CAPTIONS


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
        text = " ".join(_UNPRINTABLE.sub("", wording.without_settings(value)).split())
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


class _AmbiguousError(Exception):
    """Several of a row's fields could be its caption. The message names them and the setting."""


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
    names = _caption_fields(tuple(fields), config.caption_column)
    if template and not (names and _is_for_other_data(template, fields, config)):
        return _fill_template(template, fields, config)
    for name in names:
        captions = texts(fields[name], config.encoding)
        if not captions:
            raise _NoCaptionError(f"{name} is empty")
        if config.caption_column or _is_worded(name, captions):
            _require_no_rival(name, names)
            return captions
    if config.caption_column:
        raise _UnreadCaptionError(f"there is no {config.caption_column}")
    if _has_label(fields):
        if rivals := _fields_with_prose(fields):
            raise _AmbiguousError(
                f"the caption could come from the label, or from {' or '.join(rivals)}. Name a "
                f"column with data.caption_column, or set data.caption_template='{LABEL_TEMPLATE}'."
            )
        return _fill_template(LABEL_TEMPLATE, fields, config)
    if names:
        raise _NoCaptionError(f"{names[0]} holds only numbers or a file's name")
    error = _UnreadCaptionError if _fields_with_prose(fields) else _NoCaptionError
    raise error("no field has a caption's usual name")


@functools.lru_cache(maxsize=1024)
def _caption_fields(names: tuple[str, ...], column: str | None) -> tuple[str, ...]:
    """Return the names under which a caption may lie, the best first."""
    wanted = (column,) if column else CAPTION_FIELDS
    usual = [name for each in wanted if (name := _find(names, (each,))) is not None]
    if column:
        return tuple(usual)
    titles = [name for name in usual if canonical(name) in _TITLE_FIELDS]
    sure = [name for name in usual if name not in titles]
    return (*sure, *filter(_is_named_like_a_caption, names), *titles)


@functools.lru_cache(maxsize=1024)
def _is_named_like_a_caption(name: str) -> bool:
    """Return whether a name is not a usual one but says as much, as `blip_caption` does."""
    words = set(words_of(str(name)))
    is_about_one = bool(words & (_OTHER_WORDS | _CREDIT_WORDS | {*_LABEL_FIELDS}))
    return (
        bool(words & _CAPTION_WORDS) and not is_about_one and canonical(name) not in CAPTION_FIELDS
    )


def _require_no_rival(name: str, names: tuple[str, ...]) -> None:
    """Refuse to choose between two columns such as `short_caption` and `long_caption`."""
    rivals = list(filter(_is_named_like_a_caption, names))
    if name in rivals and len(rivals) > 1:
        raise _AmbiguousError(
            f"the caption could be {' or '.join(rivals)}. Name one with data.caption_column, or "
            "join them with data.caption_template."
        )


def _is_worded(name: str, values: tuple[str, ...]) -> bool:
    """Return whether a field's texts may be captions. Under `caption`, so may a year or a digit."""
    is_declared = str(name).lower().strip() in ("caption", "captions")
    return not values or any(wording.is_caption(each, is_declared) for each in values)


def _has_label(fields: Mapping[str, Any]) -> bool:
    label = _get(fields, "label")
    return isinstance(label, str | list) and any(map(wording.is_caption, texts(label)))


def _fields_with_prose(fields: Mapping[str, Any]) -> list[str]:
    """Return the fields of no known meaning whose text reads like a caption."""
    found = []
    for name in filter(_is_of_unknown_meaning, fields):
        with contextlib.suppress(ValueError):  # A value that cannot be decoded is no caption.
            if wording.is_phrase(fields[name]):
                found.append(name)
    return found


@functools.lru_cache(maxsize=1024)
def _is_of_unknown_meaning(name: str) -> bool:
    known = {*_CREDIT_WORDS, *_OTHER_WORDS, *_LABEL_FIELDS, "cls", "category", "error", "exif"}
    return known.isdisjoint(words_of(str(name))) and canonical(name) not in IMAGE_FIELDS


def _is_for_other_data(template: str, fields: Mapping[str, Any], config: DataConfig) -> bool:
    """Return whether a template is meant for class folders, and not for this row.

    One recipe serves both kinds of data, so such a template leaves a row's own captions alone. With
    a single source, though, a `{name}` that its table lacks is more likely a mistake.
    """
    names = _template_names(template)
    return names <= (_FOLDER_FIELDS if config.has_several_sources else {"label"}) and any(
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
