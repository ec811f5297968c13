"""WebDataset tars as a source."""

import contextlib
import posixpath
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.text import TextError, decode
from tasks.data.config import DataConfig
from tasks.data.formats import grouping, webdataset
from tasks.data.formats.columns import with_alternatives
from tasks.data.scratch import scratch_database
from tasks.data.sources import base, fields
from tasks.data.sources.base import IMAGE_SUFFIXES, Container, Record, Reject, SourceFile
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.listing import Listing, list_source

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TEXT_EXTENSIONS = (*grouping.TEXT_EXTENSIONS, "cls", "label", "prompt")


def matches(listing: Listing, config: DataConfig) -> bool:
    # Loose images beside an archive are that archive unpacked.
    num_tars = listing.count(*SUFFIXES)
    return num_tars > 0 and num_tars >= listing.count(*IMAGE_SUFFIXES)


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    return (Container(file, read) for file in listing.files(*SUFFIXES))


def read(file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    """A tar without a captioned sample may be a packed folder, so until one comes, all are kept."""
    with file.open() as stream, tempfile.TemporaryDirectory() as temp:
        items = webdataset.read(stream, file.name, max_bytes=config.max_record_bytes)
        folder = f"{temp}/tar"
        held: list[Record | Reject] = []
        for item in items:
            if isinstance(record := to_record(item, config), Record) and record.captions:
                yield from map(_loaded, held)
                yield record
                yield from (to_record(each, config) for each in items)
                return
            if isinstance(record, Record) and isinstance(record.image, bytes):
                storage.write_bytes(url := f"{temp}/{len(held)}", record.image)
                record = replace(record, image=SourceFile(record.where, url), fields={})
            held.append(record)
            if isinstance(item, webdataset.Sample):
                for field, path in item.paths.items():
                    storage.write_bytes(folder + posixpath.normpath(f"/{path}"), item.files[field])
        yield from _as_a_folder(folder, file.name, held, config)


def _loaded(item: Record | Reject) -> Record | Reject:
    if isinstance(item, Record) and isinstance(item.image, SourceFile):
        return replace(item, image=item.image.read())
    return item


def to_record(sample: webdataset.Sample | Reject, config: DataConfig) -> Record | Reject:
    """A sample's fields are its files and the entries of its JSON file."""
    if isinstance(sample, Reject):
        return sample
    if config.image_column:
        image = fields.image_field(sample.files, config)
    else:
        image = webdataset.image_field(sample.files)
    if image is None:
        return Reject(sample.where, base.NO_IMAGE, fields.describe(sample.files))
    metadata = webdataset.metadata(sample)
    splits = {}
    row: dict[str, Any] = {**sample.files, **metadata}
    for name, data in sample.files.items():
        if name.rpartition(".")[2] in _TEXT_EXTENSIONS or name == config.caption_column:
            try:
                text = decode(data, name, config.encoding, "data.encoding")
            except TextError as error:
                return Reject(sample.where, base.MALFORMED, str(error))
            lines, splits[name] = fields.caption_lines(text, lambda: [metadata], config)
            row[name] = lines if splits[name] else text
    if "cls" in row:
        row.setdefault("label", row["cls"])
    # The caption file comes first, since that is the one that people edit.
    if (main := webdataset.text_field(sample.files)) and not config.caption_column:
        listed = metadata.get("captions") or metadata.get("caption")
        row["caption"] = with_alternatives(row[main], listed, config)
    split = splits.get(config.caption_column or main or "", 0)
    return fields.to_record(sample.where, sample.files[image], row, config, sample.key, split)


def _as_a_folder(
    folder: str, name: str, held: list[Record | Reject], config: DataConfig
) -> Iterator[Record | Reject]:
    """The records of an unpacked tar that has files of captions, or else its own samples."""
    from tasks.data.sources import registry

    with contextlib.closing(scratch_database()) as db:
        catalog = Catalog(db)
        items = []
        with contextlib.suppress(UserError):
            listing, *_ = list_source(catalog, [folder], iter([0]), allow_pipe=False).listings
            catalog.index()
            format = registry.detect(listing, config)
            if format in ("manifest", "coco", "sidecars") and listing.count(*IMAGE_SUFFIXES):
                items = registry.FORMATS[format].scan(listing, config)
                held = [each for each in held if each.where == name]  # Damage to the tar.
        for item in items:
            if isinstance(item, Record) and isinstance(image := item.image, SourceFile):
                if not image.url.startswith(f"{folder}/"):
                    item = Reject(item.where, base.MISSING, f"{image.name} is not in the tar")
                else:
                    item = replace(item, image=image.read(), name=image.name)
            yield replace(item, where=f"{name}:{item.where}")
        yield from map(_loaded, held)
