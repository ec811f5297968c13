"""The worker of the shard stage, and what it leaves in storage for each unit of work.

A unit is some image files, or one container of many images. Its output is a part: tars of the
images, tables of what was read, and a manifest. A run that was stopped keeps its finished parts.
"""

import contextlib
import functools
import heapq
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from infra import storage
from infra.images import ImageError, Shape
from infra.storage import fetch
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, store
from tasks.data.config import DataConfig
from tasks.data.dedup.thumbnails import shrink
from tasks.data.ingest import decoding
from tasks.data.ingest.rows import (
    RANKS,
    TABLES,
    Content,
    PackedRecord,
    SeenFile,
    split_score,
    stored_captions,
)
from tasks.data.scratch import ParquetRows, printable, rank, scratch_database
from tasks.data.shards import HASH_DIGITS, short_hash
from tasks.data.shards.tars import PART_KIND, Tar, TarWriter, files_of
from tasks.data.sources.base import TOO_LARGE, Container, Record, Reject

_LOSSLESS_FORMATS = ("PNG", "BMP", "TIFF", "PPM")
_MAX_RECENT_CONTENTS = 100_000
_BYTES_PER_RECORD_LOOKED_AT = 10_000  # A large image counts as several records.


@dataclass(frozen=True)
class DecodeJob:
    """What all the units of a run share."""

    config: DataConfig
    folder: str
    """Where the parts go."""
    payload: decoding.Payload
    known_contents: File | None
    """The sorted hashes of the files that have been decoded already, as a NumPy array."""
    working_folder: str
    """Where a `pipe:` command runs."""


@dataclass(frozen=True)
class Subsample:
    """Take `keep` records of a container, by their hash, from about the first `look_at`."""

    keep: int
    look_at: int


@dataclass(frozen=True)
class FileUnit:
    """Some image files, each given by its url, stamp, size and group."""

    name: str
    held_out: bool
    files: list[tuple[str, str, int | None, str | None]]


@dataclass(frozen=True)
class ContainerUnit:
    """A container, with the number and the settings of its source."""

    name: str
    held_out: bool
    container: Container
    subsample: Subsample | None
    source: int
    config: DataConfig


Unit = FileUnit | ContainerUnit


def write_part(job: DecodeJob, keyed_unit: tuple[str, Unit]) -> int:
    """Write a unit's part under its key, and return how many images had to be decoded."""
    key, unit = keyed_unit
    with contextlib.ExitStack() as cleanup:
        part = _PartWriter(job, key, unit.held_out, cleanup)
        if isinstance(unit, FileUnit):
            part.add_files(unit)
        else:
            part.add_container(unit)
        part.commit()
    return part.num_decoded


class _PartWriter:
    def __init__(
        self, job: DecodeJob, key: str, held_out: bool, cleanup: contextlib.ExitStack
    ) -> None:
        self._job = job
        self._key = key
        self._held_out = held_out
        self._cleanup = cleanup
        self._folder = storage.join(job.folder, key)
        self._temp = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._tables = {
            name: ParquetRows(self._temp / f"{name}.parquet", schema)
            for name, schema in TABLES.items()
        }
        self._known_contents = _open_hashes(job.known_contents)
        self._recent_contents: set[str] = set()
        # These go by whether they are held out, and by their bucket.
        self._open_tars: dict[tuple[bool, Shape | None], TarWriter] = {}
        self._finished_tars: list[Tar] = []
        self.num_decoded = 0

    def add_files(self, unit: FileUnit) -> None:
        is_remote = any("://" in url for url, *_ in unit.files)
        mapper = fetch.concurrently if is_remote else map
        results = mapper(
            lambda file: decoding.read_file(file[0], file[2], self._job.config), unit.files
        )
        for (url, stamp, _, group), result in zip(unit.files, results, strict=True):
            if isinstance(result, bytes):
                content = self._add_image(result, group)
            else:
                content = short_hash(f"{url}\0{stamp}".encode())
                self._add_reject(content, *result)
            self._tables["seen"].add(SeenFile(url, stamp, content))

    def add_container(self, unit: ContainerUnit) -> None:
        file = unit.container.file
        if file.url.startswith(fetch.PIPE) and Path(self._job.working_folder).is_dir():
            self._cleanup.enter_context(contextlib.chdir(self._job.working_folder))
        items = unit.container.read(file, unit.config)
        if unit.subsample:
            items = _subsample(items, unit.subsample)
        for item in items:
            place = printable(item.where)
            if isinstance(item, Reject):
                detail = printable(item.detail)
                record = PackedRecord(unit.name, place, place, reason=item.reason, detail=detail)
            else:
                assert isinstance(item.image, bytes)
                record = PackedRecord(
                    unit.name,
                    place,
                    printable(item.name or place),
                    *stored_captions(item.captions, unit.config.max_caption_length),
                    grp=item.group,
                    content=self._add_image(item.image, item.group),
                    split=item.split,
                )
            self._tables["packed"].add(record)

    def commit(self) -> None:
        """Store the tars and the tables, and then the manifest that makes them a part."""
        tars = self._finished_tars + [tar.finish(self._folder) for tar in self._open_tars.values()]
        files = files_of(tars)
        for name, table in self._tables.items():
            table.close()
            if not table.is_empty:
                files[name] = store(self._folder, table.path.name, table.path)
        details = {"tars": [tar.as_json() for tar in tars]}
        Manifest(self._folder, PART_KIND, self._key, files=files, details=details).commit()

    def _add_image(self, data: bytes, group: str | None) -> str:
        """Decode and store an image file, unless that was done before, and return its hash."""
        config = self._job.config
        payload = self._job.payload
        content = decoding.content_hash(data, config.max_pixels)
        if self._is_known(content):
            return content
        if len(data) > config.max_record_bytes:
            self._add_reject(content, TOO_LARGE, f"the image has {len(data):,} bytes")
            return content
        self.num_decoded += 1
        try:
            image = decoding.decode(data, config, payload)
            suffix, encoded = decoding.encode(image, data, config, payload)
        except ImageError as error:
            self._add_reject(content, error.reason, error.detail)
            return content

        # Two files of one image differ as originals, and are the same once decoded.
        stem = content if payload == "original" else image.srgb_id or image.id
        tar = self._tar_for(image, group)
        member = tar.add(f"{stem}.{suffix}", encoded)
        if payload == "pixels":
            original = *image.whole.size, image.file_format in _LOSSLESS_FORMATS
            tar.thumbnails.setdefault(member.record, (shrink(image.pixels), original))
        width, height = image.original_size
        row = Content(content, image.id, width, height, *member, srgb=image.srgb_id)
        self._tables["contents"].add(row)
        return content

    def _add_reject(self, content: str, reason: str, detail: str) -> None:
        self._tables["contents"].add(Content(content, reason=reason, detail=printable(detail)))

    def _is_known(self, content: str) -> bool:
        """Say whether an earlier run or this unit has met these bytes, and remember them."""
        if content in self._recent_contents:
            return True
        if len(self._recent_contents) >= _MAX_RECENT_CONTENTS:
            self._recent_contents.clear()
        self._recent_contents.add(content)
        known = self._known_contents
        place = known.searchsorted(content.encode())
        return bool(place < len(known) and known[place] == content.encode())

    def _tar_for(self, image: decoding.DecodedImage, group: str | None) -> TarWriter:
        """Give the open tar of an image's bucket and likely split, or a new one if that is full.

        The indexes decide the split. Tars follow it so that evaluation fetches few bytes.
        """
        config = self._job.config
        if config.eval_source is not None or self._job.payload == "view":
            held_out = self._held_out
        else:
            held_out = split_score(image.id, group) < config.eval_fraction * RANKS
        height, width = image.pixels.shape[:2]
        bucket = (height, width) if config.fit == "bucket" else None
        tar = self._open_tars.get((held_out, bucket))
        if tar and len(tar.members) >= config.images_per_shard:
            self._finished_tars.append(self._open_tars.pop((held_out, bucket)).finish(self._folder))
            tar = None
        if tar is None:
            number = len(self._finished_tars) + len(self._open_tars)
            tar = TarWriter(self._temp / f"{self._key}-{number}", held_out, bucket)
            self._cleanup.callback(tar.stream.close)
            self._open_tars[held_out, bucket] = tar
        return tar


@functools.lru_cache(maxsize=1)  # A worker checks the file once, and not for every unit.
def _open_hashes(file: File | None) -> np.ndarray:
    if file is None:
        return np.array([], f"S{HASH_DIGITS}")
    return np.load(local_path(file, verify=True), mmap_mode="r")


def _subsample(items: Iterator[Record | Reject], wanted: Subsample) -> Iterator[Record | Reject]:
    """Yield the records whose names have the lowest ranks, in their order.

    Simply taking the first would give a single class of a container that is sorted by class.
    """
    negated_ranks: list[int] = []  # A heap of the lowest so far, whose first is their highest.
    looked_at = 0
    with contextlib.closing(scratch_database()) as db:
        db.execute("CREATE TABLE candidates (rank INT, fields TEXT, image BLOB)")
        for count, item in enumerate(items, 1):
            fields: list[object]
            if isinstance(item, Record):
                assert isinstance(item.image, bytes)
                image = item.image
                item_rank = rank(printable(item.name or item.where))
                fields = [item.where, item.captions, item.group, item.name, {}, item.split]
            else:
                image = None
                item_rank = rank(printable(item.where))
                fields = [item.where, item.reason, item.detail]
            if len(negated_ranks) < wanted.keep or item_rank < -negated_ranks[0]:
                heapq.heappush(negated_ranks, -item_rank)
                if len(negated_ranks) > wanted.keep:
                    heapq.heappop(negated_ranks)
                candidate = [item_rank, json.dumps(fields), image]
                db.execute("INSERT INTO candidates VALUES (?, ?, ?)", candidate)
            looked_at += max(1, len(image or b"") // _BYTES_PER_RECORD_LOOKED_AT)
            if looked_at >= wanted.look_at and count >= wanted.keep:
                break
        del items  # This stops a pipe's command.
        query = "SELECT fields, image FROM candidates WHERE rank <= ? ORDER BY rowid"
        for text, image in db.execute(query, [-min(negated_ranks, default=0)]):
            where, *rest = json.loads(text)
            yield Reject(where, *rest) if image is None else Record(where, image, *rest)
