"""A source, read once and in order by the flow's own process."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from infra import storage
from infra.errors import UserError
from infra.storage import fetch
from tasks.data.config import DataConfig
from tasks.data.formats.mds import Column
from tasks.data.ingest.decoding import read_file
from tasks.data.scratch import printable, scratch_database
from tasks.data.sources import registry
from tasks.data.sources.base import MISSING, Container, Record, Reject, SourceFile
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.listing import Listing, Source, expand, list_source
from tasks.precompute.config import JobConfig

PAIR_COLUMNS = (Column("caption", "str"), Column("image", "bytes"), Column("origin", "str"))


@dataclass(frozen=True, slots=True)
class MdsSample:
    """A caption to encode, and the columns that go with it into the output's `folder`."""

    where: str
    caption: str
    values: dict[str, bytes]
    columns: tuple[Column, ...] = PAIR_COLUMNS
    folder: str = ""


class ImageInput(NamedTuple):
    """A record with its image's file as it is, and that file's path or its place in a shard."""

    record: Record
    image: bytes
    origin: str

    def rows(self) -> Iterator[MdsSample]:
        shared = {"image": self.image, "origin": printable(self.origin).encode()}
        for caption in self.record.captions:
            yield MdsSample(self.record.where, caption, shared | {"caption": caption.encode()})


@dataclass
class RowCounts:
    """What is known of a source's size. A container, such as a tar, is counted as it is read."""

    num_rows: int = 0
    num_containers: int = 0
    containers_read: int = 0
    rows_in_containers: int = 0

    @property
    def expected(self) -> int | None:
        """The rows in all, if the containers that are not yet read are like the others."""
        if self.num_containers and not self.containers_read:
            return None
        packed = self.rows_in_containers * self.num_containers // max(1, self.containers_read)
        return self.num_rows + packed


class Inputs:
    """An opened source: its listings, each with the name of its format."""

    def __init__(self, source: Source, config: DataConfig) -> None:
        self.config = config
        self.missing = source.missing
        self.row_counts = RowCounts(num_rows=len(source.missing))
        self.listings = [
            (listing, registry.detect(listing, config))
            for listing in source.listings
            if listing.count() or not source.missing  # Or it is a glob among the missing.
        ]

    @property
    def notes(self) -> list[str]:
        """Choices that were made for the user, such as a file's encoding."""
        notes = [note for listing, _ in self.listings for note in listing.notes]
        passed_over = [
            each for listing, _ in self.listings for each in listing.passed_over.values()
        ]
        return notes + [f"Passed over {each}." for each in passed_over]

    def pairs(self) -> Iterator[MdsSample | Reject]:
        """Yield a row for each caption of each image."""
        for listing, name in self.listings:
            self.count(listing, name)
        yield from self.missing
        for listing, name in self.listings:
            for item in self.images(listing, name):
                if isinstance(item, Reject):
                    yield item
                else:
                    yield from item.rows()

    def count(self, listing: Listing, name: str) -> None:
        """Count a listing's rows. A scan opens no image, so it is cheap beside encoding."""
        for item in registry.FORMATS[name].scan(listing, self.config):
            if isinstance(item, Container):
                self.row_counts.num_containers += 1
            else:
                self.row_counts.num_rows += _num_rows(item)

    def images(self, listing: Listing, name: str) -> Iterator[ImageInput | Reject]:
        """Read the images of a listing in order, many at a time."""
        items = registry.FORMATS[name].scan(listing, self.config)
        return fetch.concurrently(self._image, self._unpacked(items))

    def _unpacked(self, items: Iterable[Record | Reject | Container]) -> Iterator[Record | Reject]:
        for item in items:
            if not isinstance(item, Container):
                yield item
                continue
            num_rows = 0
            try:
                for each in item.read(item.file, self.config):
                    num_rows += _num_rows(each)
                    yield each
            except FileNotFoundError:  # On the web, that shows only now.
                yield Reject(item.file.name, MISSING, "there is no such file")
            self.row_counts.containers_read += 1
            self.row_counts.rows_in_containers += num_rows

    def _image(self, item: Record | Reject) -> ImageInput | Reject:
        if isinstance(item, Reject):
            return item
        if not isinstance(file := item.image, SourceFile):
            return ImageInput(item, file, item.where)
        data = read_file(file.url, file.size, self.config, "pass --skip-unreachable")
        if not isinstance(data, bytes):
            return Reject(item.where, data[0], f"{file.name}: {data[1]}")
        return ImageInput(item, data, file.name)


def _num_rows(item: Record | Reject) -> int:
    return len(item.captions) if isinstance(item, Record) else 1


@contextlib.contextmanager
def open_inputs(
    source: str, dest: str, job: JobConfig, subdirs: Sequence[str] = ()
) -> Iterator[Inputs]:
    """List a source. A `pipe:` runs only where TESSERA_ALLOW_PIPE=1, as the commands set it."""
    config = DataConfig(
        source=source,
        caption_column=job.caption_column,
        image_column=job.image_column,
        caption_template=job.caption_template,
        skip_unreachable=job.skip_unreachable,
    )
    entries = expand(source)
    if subdirs:
        if len(entries) > 1 or entries[0].startswith(fetch.PIPE):
            raise UserError("To choose subdirectories, give the one folder that holds them.")
        entries = [storage.join(entries[0], subdir) for subdir in subdirs]
    for entry in entries:
        if f"{entry}/".startswith(f"{dest}/"):
            raise UserError(f"The source {entry} lies in the destination. Write somewhere else.")
    with contextlib.closing(scratch_database()) as database:
        try:
            catalog = Catalog(database)
            ours = [dest, str(storage.home())]
            listed = list_source(catalog, entries, itertools.count(), allow_pipe=False, skip=ours)
            if subdirs and listed.missing:
                where = listed.missing[0].where
                raise UserError(f"{source} has no subdirectory {where}. Check its name.")
            catalog.index()
            yield Inputs(listed, config)
        finally:
            fetch.close_archives()
