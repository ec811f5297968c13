"""Tars as a source: WebDataset shards, or a folder of images and captions that was packed."""

import contextlib
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.text import TextError, decode
from tasks.data.config import DataConfig
from tasks.data.formats import grouping, webdataset
from tasks.data.scratch import scratch_database
from tasks.data.sources import base, fields
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.listing import Listing, list_source

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TEXT_EXTENSIONS = (*grouping.TEXT_EXTENSIONS, "cls", "label", "prompt")


@dataclass(frozen=True)
class Tars:
    """The layout. It is given `scan_folder`, since only the registry knows the other layouts."""

    scan_folder: Callable[[Listing, DataConfig], Iterator[Record | Reject] | None]
    """Scans an unpacked tar, or returns None if no file in it captions its images."""

    def matches(self, listing: Listing, config: DataConfig) -> bool:
        # Loose images beside an archive are that archive unpacked.
        num_tars = listing.count(*SUFFIXES)
        return num_tars > 0 and num_tars >= listing.num_images

    def scan(self, listing: Listing, config: DataConfig) -> Iterator[Container]:
        return (Container(file, self._read) for file in listing.files(*SUFFIXES))

    def _read(self, file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
        """Yield a tar's samples.

        A tar in which no sample has a caption may be a packed folder, and a pipe cannot be read
        twice. So until a caption comes, the files are unpacked and the records are held back.
        """
        with file.open() as stream, tempfile.TemporaryDirectory() as temp:
            samples = webdataset.read(stream, file.name, max_bytes=config.max_record_bytes)
            folder = f"{temp}/tar"
            held: list[Record | Reject] = []
            for sample in samples:
                record = to_record(sample, config)
                if isinstance(record, Record) and record.captions:
                    yield from map(_loaded, held)
                    yield record
                    yield from (to_record(each, config) for each in samples)
                    return
                if isinstance(record, Record) and isinstance(record.image, bytes):
                    url = f"{temp}/{len(held)}"
                    storage.write_bytes(url, record.image)
                    record = replace(record, image=SourceFile(record.where, url), fields={})
                held.append(record)
                if isinstance(sample, webdataset.Sample):
                    for field, path in sample.paths.items():
                        # Normalised from a root, a name with `..` cannot leave the folder.
                        url = folder + posixpath.normpath(f"/{path}")
                        storage.write_bytes(url, sample.files[field])
            yield from self._read_unpacked(folder, file.name, held, config)

    def _read_unpacked(
        self, folder: str, tar_name: str, held: list[Record | Reject], config: DataConfig
    ) -> Iterator[Record | Reject]:
        """Yield the records of an unpacked tar that has files of captions, or else those held."""
        with contextlib.closing(scratch_database()) as db:
            catalog = Catalog(db)
            items = None
            with contextlib.suppress(UserError):  # The folder is no dataset, or is not there.
                listing = list_source(catalog, [folder], iter([0]), allow_pipe=False).listings[0]
                catalog.index()
                items = self.scan_folder(listing, config)
            if items is not None:
                # Of what was held, only damage to the tar as a whole still counts.
                held = [each for each in held if each.where == tar_name]
                for item in items:
                    where = f"{tar_name}:{item.where}"
                    if isinstance(item, Reject) or isinstance(item.image, bytes):
                        yield replace(item, where=where)
                    elif item.image.url.startswith(f"{folder}/"):
                        yield replace(
                            item, where=where, image=item.image.read(), name=item.image.name
                        )
                    else:
                        yield Reject(where, base.MISSING, f"{item.image.name} is not in the tar")
        yield from map(_loaded, held)


def _loaded(item: Record | Reject) -> Record | Reject:
    """Read back the image of a record that was held on disk."""
    if isinstance(item, Record) and isinstance(item.image, SourceFile):
        return replace(item, image=item.image.read())
    return item


def to_record(sample: webdataset.Sample | Reject, config: DataConfig) -> Record | Reject:
    """Make a record of a sample, whose fields are its files and the entries of its JSON file."""
    if isinstance(sample, Reject):
        return sample
    if config.image_column:
        image = fields.image_field(sample.files, config)
    else:
        image = webdataset.image_field(sample.files)
    if image is None:
        return Reject(sample.where, base.NO_IMAGE, fields.describe(sample.files))
    metadata = webdataset.metadata(sample)
    splits = {}  # The `Record.split` of each text file.
    row: dict[str, Any] = {**sample.files, **metadata}
    for name, data in sample.files.items():
        if name.rpartition(".")[2] in _TEXT_EXTENSIONS or name == config.caption_column:
            try:
                text = decode(data, name, config.encoding, "data.encoding")
            except TextError as error:
                return Reject(sample.where, base.MALFORMED, str(error))
            lines, splits[name] = fields.caption_lines(text, lambda: [metadata], config)
            row[name] = lines if splits[name] == 1 else "".join(lines)
    if "cls" in row:
        row.setdefault("label", row["cls"])
    # The caption file comes first, since that is the one that people edit.
    main = webdataset.text_field(sample.files)
    if main and not config.caption_column:
        listed = metadata.get("captions") or metadata.get("caption")
        row["caption"] = fields.with_alternatives(row[main], listed, config)
    split = splits.get(config.caption_column or main or "", 0)
    return fields.to_record(sample.where, sample.files[image], row, config, sample.key, split)
