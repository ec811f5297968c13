"""Images whose captions a photo manager or a drawing tool has stored in them, or in XMP files."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from PIL import ExifTags, Image, ImageFile, IptcImagePlugin

from infra import images
from infra.errors import UserError
from infra.storage import fetch
from infra.text import TextError
from tasks.data.config import DataConfig
from tasks.data.sources import fields, wording
from tasks.data.sources.base import NO_CAPTION, Record, Reject, SourceFile
from tasks.data.sources.layouts.class_folders import refuse_unread_captions
from tasks.data.sources.listing import Listing

_SAMPLED_IMAGES = 32
_DESCRIPTION = "{http://purl.org/dc/elements/1.1/}description"
_IPTC_CAPTION = (2, 120)
# What cameras, phones and editors write in place of a description.
_BOILERPLATE = re.compile(
    r"(\w+ )?digital (still )?camera\b.{,20}|sony dsc|dcim[\\/].*|exif_jpeg\w*|<.*>|\W*"
    r"|default|untitled|screenshot|image|picture|camera|none|null|(auto|normal|hdr|nor|rbt|dav|mde)"
    r"|(created|processed|edited|made|generated|converted) (with|by|using) .*"
    r"|(copyright|©|\(c\)) .*|\w+ ?[:=].*[;,] ?\w+ ?[:=].*",
    re.IGNORECASE,
)
_MIDJOURNEY_OPTIONS = re.compile(r"( --\w+.*)? Job ID: [-0-9a-f]+$")


def matches(listing: Listing, config: DataConfig) -> bool:
    """Return whether at least half of the images have descriptions, and not all the same one.

    Images from the web often have a stray description, which must not displace their classes. Where
    the folders' names would not be used anyway, any description is enough.
    """
    if not listing.num_images or not _wants_descriptions(config):
        return False
    step = max(1, listing.num_images // _SAMPLED_IMAGES)
    sample = list(_described(listing, itertools.islice(listing.images(), 0, None, step), config))
    found = {image: text for image, text in sample if text}
    is_boilerplate = len(found) > 1 and len(set(found.values())) == 1
    if found and not is_boilerplate and (config.takes_uncaptioned or 2 * len(found) >= len(sample)):
        return True
    if found:
        listing.passed_over["descriptions"] = (
            f"descriptions inside some images (such as {next(iter(found)).name}), which "
            "data.format=descriptions would use"
        )
    return False


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    """Yield a record for each image. Unlike other layouts, this reads the start of each."""
    if config.format is None:
        refuse_unread_captions(listing, config)
    listing.captions_from.append("the descriptions stored with the images")
    for image, text in _described(listing, listing.images(), config):
        if text or config.takes_uncaptioned:
            yield fields.to_record(image.name, image, {"description": text}, config)
        else:
            detail = "it has no description. To use the folders' names, set data.format=folders"
            yield Reject(image.name, NO_CAPTION, detail)


def _wants_descriptions(config: DataConfig) -> bool:
    """Return whether the settings leave room for descriptions. A template of folders does not."""
    if config.caption_template:
        return "{description}" in config.caption_template
    return config.caption_column in (None, "description")


def _described(
    listing: Listing, files: Iterator[SourceFile], config: DataConfig
) -> Iterator[tuple[SourceFile, str]]:
    """Yield each image with its description, which may be empty."""
    has_xmp_files = listing.count(".xmp") > 0

    def with_xmp_file(image: SourceFile) -> tuple[SourceFile, SourceFile | None]:
        names = (f"{image.basename}.xmp", f"{image.stem}.xmp") if has_xmp_files else ()
        return image, next(filter(None, (listing.beside(image, name) for name in names)), None)

    # Only the reading is done on threads, since the catalog belongs to this one.
    mapper = fetch.concurrently if "://" in listing.label else map
    pairs = map(with_xmp_file, files)
    return mapper(lambda pair: (pair[0], _description(pair[0], pair[1], config)), pairs)


def _description(image: SourceFile, xmp_file: SourceFile | None, config: DataConfig) -> str:
    """Return the first of an image's stored texts that is a caption."""
    if fetch.is_web(image.url):
        return ""
    try:
        stored = [_from_xmp(xmp_file.read())] if xmp_file else []
        with image.open() as stream, warnings.catch_warnings(action="ignore"):
            stored += _stored_texts(images.open_header(stream))
    except UserError:  # The server is failing, which says nothing about the image.
        raise
    except Exception:  # Pillow raises many kinds. Decoding will say what is wrong with the file.
        return ""
    for value in stored:
        with contextlib.suppress(TextError):
            for text in fields.texts(value, config.encoding):
                if wording.is_caption(text) and not _BOILERPLATE.fullmatch(text):
                    return _MIDJOURNEY_OPTIONS.sub("", text)
    return ""


def _stored_texts(image: ImageFile.ImageFile) -> list[Any]:
    """Return what an image holds in each place where a description may be, the likeliest first."""
    info = image.info
    exif = Image.Exif()
    exif.load(info.get("exif", b""))
    tags = image.getexif() if image.format == "TIFF" else exif
    # Pillow reads EXIF's text as Latin-1, and most programs write UTF-8 there.
    description = str(tags.get(ExifTags.Base.ImageDescription, "")).encode("latin-1", "replace")
    camera = [
        str(tags.get(tag, "")).strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model)
    ]
    description = description.strip(b"\0 ")
    names_the_camera = description.decode("latin-1") in (*camera, " ".join(camera))
    comment = tags.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    return [
        _from_xmp(info.get("xmp") or info.get("XML:com.adobe.xmp", "").encode()),
        (IptcImagePlugin.getiptcinfo(image) or {}).get(_IPTC_CAPTION),
        None if names_the_camera else description,
        bytes(tags.get(ExifTags.Base.XPComment, b"")).decode("utf-16-le", "ignore"),
        info.get("Description"),
        _from_parameters(info.get("parameters") or info.get("invokeai_metadata", "")),
        _from_user_comment(comment),
        _from_graph(info.get("prompt", "")),
    ]


def _from_xmp(packet: bytes) -> str | None:
    """Return an XMP packet's description, in its first language."""
    with contextlib.suppress(ElementTree.ParseError):
        for element in ElementTree.fromstring(packet.strip(b"\0 \r\n")).iter():
            if element.tag == _DESCRIPTION:
                return next(filter(str.strip, element.itertext()), None)
            if _DESCRIPTION in element.attrib:
                return element.attrib[_DESCRIPTION]
    return None


def _from_parameters(text: str) -> str | None:
    """Return a drawing tool's parameters as text, or their prompt if they are in JSON."""
    if not text.startswith("{"):
        return text
    with contextlib.suppress(ValueError, AttributeError):
        entries = json.loads(text)
        entries = entries.get("sui_image_params", entries)  # SwarmUI wraps them.
        return entries.get("prompt") or entries.get("positive_prompt")
    return wording.without_settings(text)  # A prompt may begin with a brace too.


def _from_user_comment(comment: Any) -> str | None:
    """Return the prompt that a drawing tool has put into EXIF. Cameras put their own data there."""
    if not isinstance(comment, bytes):
        return None
    code, data = comment[:8], comment[8:]
    text = data.decode("utf-16-be" if code.startswith(b"UNICODE") else "utf-8", "ignore")
    return text if wording.without_settings(text) != text else None


def _from_graph(graph: str) -> str | None:
    """Return the text that feeds the `positive` input of a sampler in ComfyUI's graph."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, StopIteration):
        nodes = {key: node["inputs"] for key, node in json.loads(graph).items()}
        inputs = next(each for each in nodes.values() if "positive" in each)
        for _ in nodes:  # A link is a node's key and the number of its output.
            if isinstance(inputs.get("text"), str):
                return inputs["text"]
            link = inputs.get("positive") or inputs.get("conditioning") or inputs["text"]
            inputs = nodes[link[0]]
    return None
