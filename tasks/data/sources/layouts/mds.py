"""MosaicML's MDS as a source: one index, or subdirectories that each have their own."""

import dataclasses
import functools
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from infra.errors import UserError
from infra.images import ImageError
from infra.storage.manifest import digest
from tasks.data.config import DataConfig
from tasks.data.formats import mds, mds_encodings
from tasks.data.sources import base, fields
from tasks.data.sources.base import MALFORMED, Container, Record, Reject, SourceFile
from tasks.data.sources.listing import Listing

SUFFIXES = tuple(f".mds{each}" for each in ("", ".br", ".bz2", ".gz", ".snappy", ".zstd"))


class Stored(NamedTuple):
    """A shard that an index names. `file` is None if it is not there."""

    name: str
    shard: mds.Shard
    file: SourceFile | None


def matches(listing: Listing, config: DataConfig) -> bool:
    return listing.count(*SUFFIXES) > 0 or any(_indexes(listing))


def scan(listing: Listing, config: DataConfig) -> Iterator[Container | Reject]:
    """Yield a container for each shard, and a reject for each row of a shard that is gone."""
    for stored in shards(listing):
        if isinstance(stored, Reject):
            yield stored
        elif stored.file is None:
            yield from _missing(stored)
        else:
            # The index says how to read the shard, so a change to its entry is a change too.
            stamp = f"{stored.file.stamp}:{digest(dataclasses.asdict(stored.shard))}"
            file = dataclasses.replace(stored.file, stamp=stamp)
            yield Container(file, functools.partial(read, stored.shard))


def shards(listing: Listing) -> Iterator[Stored | Reject]:
    """Yield each shard once, though both its own index and a merged one above may name it."""
    listed = {file.name: file for file in listing.files(*SUFFIXES)}
    indexes = list(_indexes(listing))
    only_listed = not indexes
    if only_listed:  # The source names shards, and their index lies beside them.
        folders = {posixpath.dirname(name): file for name, file in listed.items()}
        beside = (listing.beside(file, mds.INDEX) for file in folders.values())
        indexes = [(index, index.read()) for index in beside if index]
    if not indexes:
        raise UserError(
            f"There is no {mds.INDEX} beside {min(listed)}, so whatever wrote these MDS shards "
            "did not finish. Run it again, or copy the index too."
        )
    seen: set[str] = set()
    for index, content in indexes:
        folder = posixpath.dirname(index.name)
        for shard in mds.parse_index(content, index.name):
            names = [posixpath.normpath(posixpath.join(folder, name)) for name in shard.names]
            is_wanted = not only_listed or any(name in listed for name in names)
            if is_wanted and seen.isdisjoint(names):
                found = (
                    listed.get(name) or listing.beside(index, path)
                    for name, path in zip(names, shard.names, strict=True)
                )
                file = next(filter(None, found), None)
                yield Stored(file.name if file else names[0], shard, file)
            seen.update(names)
    for name in sorted(listed.keys() - seen):
        yield Reject(name, MALFORMED, f"no {mds.INDEX} names this shard")


def rows(stored: Stored, config: DataConfig) -> Iterator[mds.EncodedSample | Reject]:
    """Yield a shard's rows as they are stored, and a reject for each row that cannot be read."""
    name, shard, file = stored
    if file is None:
        yield from _missing(stored)
        return
    try:
        with file.open() as stream:
            yield from mds.read(stream, name, shard, max_bytes=config.max_record_bytes)
    except FileNotFoundError:  # On the web, that shows only now.
        yield from _missing(stored)


def read(shard: mds.Shard, file: SourceFile, config: DataConfig) -> Iterator[Record | Reject]:
    """Yield a record for each image of each row in a shard."""
    for row in rows(Stored(file.name, shard, file), config):
        if isinstance(row, Reject):
            yield row
            continue
        try:
            yield from _records(row, shard, config)
        except ImageError as error:
            yield Reject(row.where, error.reason, error.detail)
        except BadValueError as error:
            yield Reject(row.where, MALFORMED, str(error))


class BadValueError(ValueError):
    """A column is needed and cannot be decoded."""


class Values(Mapping[str, Any]):
    """A row's values, each decoded only when asked for, so that an unread pickle does no harm."""

    def __init__(self, row: mds.EncodedSample, shard: mds.Shard, config: DataConfig) -> None:
        self.encodings = {column.name: column.encoding for column in shard.columns}
        self._row = row
        self._config = config

    def __iter__(self) -> Iterator[str]:
        return iter(self.encodings)

    def __len__(self) -> int:
        return len(self.encodings)

    def __getitem__(self, name: str) -> Any:
        if name == "caption" and "captions" in self.encodings and not self._config.caption_column:
            return fields.with_alternatives(
                self.decode(name), self.decode("captions"), self._config
            )
        return self.decode(name)

    def decode(self, name: str) -> Any:
        """Return one column's value as it is stored, without the alternatives to a caption."""
        encoding = self.encodings[name]
        data = self._row.values[name]
        try:
            return mds_encodings.decode(encoding, data, self._config.max_pixels)
        except ImageError:
            raise
        except ValueError as error:
            raise BadValueError(f"{name} cannot be read: {error}") from None


def _missing(stored: Stored) -> Iterator[Reject]:
    """Reject every row of a shard that is not there."""
    detail = f"{mds.INDEX} names a shard that is gone"
    return mds.lost(stored.name, stored.shard, base.MISSING, detail)


def _records(row: mds.EncodedSample, shard: mds.Shard, config: DataConfig) -> list[Record | Reject]:
    """Return the records of one row, whose image column may hold a list of images."""
    values = Values(row, shard, config)
    images = (*mds_encodings.IMAGES, *mds_encodings.IMAGE_LISTS)
    binary = {
        name: row.values[name]
        for name, encoding in values.encodings.items()
        if encoding.partition(":")[0] in (*images, "bytes", "ndarray", "pkl")
    }
    declared = [name for name in binary if values.encodings[name] in images]
    name = fields.binary_image_field(binary, config, declared)
    image = [] if name is None else values[name]
    if isinstance(image, np.ndarray):
        image = mds_encodings.image_file(image)
    if isinstance(image, bytes):
        return [fields.to_record(row.where, image, values, config)]
    if not image:
        return [Reject(row.where, base.NO_IMAGE, fields.describe(values))]
    return [
        fields.to_record(f"{row.where}[{number}]", each, values, config)
        for number, each in enumerate(image)
    ]


def _indexes(listing: Listing) -> Iterator[tuple[SourceFile, bytes]]:
    """Yield each index with its content, outermost first, so that a merged one sets the order."""
    for file in sorted(listing.files(mds.INDEX), key=lambda each: each.name.split("/")[:-1]):
        if file.basename == mds.INDEX and mds.is_index(content := file.read()):
            yield file, content
