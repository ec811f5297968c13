"""Images and nothing else. The name of an image's folder is its label, and makes its caption."""

import dataclasses
import posixpath
from collections.abc import Iterator

from infra import fetch
from tasks.data.config import DataConfig
from tasks.data.sources.base import IMAGE_SUFFIXES, Listing, Record, Reject
from tasks.data.sources.fields import LABEL_TEMPLATE, to_record


def matches(listing: Listing) -> bool:
    return listing.count(*IMAGE_SUFFIXES) > 0


def scan(listing: Listing, config: DataConfig) -> Iterator[Record | Reject]:
    if not config.caption_template and not config.caption_column:
        config = dataclasses.replace(config, caption_template=LABEL_TEMPLATE)
    first_label, several_labels = None, False
    for file in listing.files(*IMAGE_SUFFIXES):
        inside = fetch.split_member(file.url)
        folder, name = posixpath.split("/".join(inside) if inside else file.url)
        label = posixpath.basename(folder).removesuffix(".zip").replace("_", " ")
        first_label = first_label or label
        several_labels |= label != first_label
        fields = {"label": label, "name": posixpath.splitext(name)[0].replace("_", " ")}
        yield to_record(file.name, file, fields, config)
    if not several_labels and "{label}" in (config.caption_template or ""):
        listing.note(
            f"No captions were found, and every picture has the label {first_label!r}, "
            "its folder's name."
        )
