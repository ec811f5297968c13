"""The worker of the shard stage: it turns one unit of a source into a part."""

import contextlib
import dataclasses
import heapq
import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from infra import images, storage
from infra.storage import fetch
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, store
from tasks.data.config import DataConfig
from tasks.data.dedup.fingerprints import fingerprint
from tasks.data.dedup.thumbnails import shrink
from tasks.data.ingest.rows import RANKS, split_score, stored_captions
from tasks.data.ingest.unit_outputs import (
    FINGERPRINTS,
    FINGERPRINTS_SCHEMA,
    PART_KIND,
    TABLES,
    Tar,
    describe_tars,
)
from tasks.data.scratch import ParquetRows, printable, rank, scratch_database
from tasks.data.shards import codecs
from tasks.data.shards.identity import HASH_DIGITS, short_hash
from tasks.data.shards.pixels import Payload, Picture, read_picture
from tasks.data.shards.tars import TarWriter
from tasks.data.sources import base
from tasks.data.sources.base import Container, Record, Reject

NUM_PREVIEWS = 48
_PORTABLE_FORMATS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
_LOSSLESS_FORMATS = ("PNG", "BMP", "TIFF", "PPM")
_REMEMBERED_CONTENTS = 100_000
_BYTES_PER_RECORD_LOOKED_AT = 10_000


@dataclass(frozen=True)
class Job:
    """What all the units of a run share."""

    config: DataConfig
    folder: str
    payload: Payload
    known: File | None
    """The sorted hashes of the files that earlier runs decoded, as a NumPy array."""
    working_folder: str
    """Where a `pipe:` command runs."""


@dataclass(frozen=True)
class Draw:
    """Take `keep` records of a container, by their hash, from about the first `look`."""

    keep: int
    look: int


@dataclass(frozen=True)
class Unit:
    """Some files, as (url, stamp, size, group), or a container with its name in `packed`."""

    key: str
    held_out: bool
    files: tuple[tuple[str, str, int | None, str | None], ...] = ()
    container: Container | None = None
    name: str = ""
    draw: Draw | None = None
    source: int = 0
    config: DataConfig | None = None
    """The settings of the container's source."""


class Decoder:
    """Writes a unit's part under `job.folder`, and returns how many images it decoded."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._known = np.array([], f"S{HASH_DIGITS}")
        if job.known is not None:
            self._known = np.load(local_path(job.known, verify=True), mmap_mode="r")

    def __call__(self, unit: Unit) -> int:
        with tempfile.TemporaryDirectory() as temp, contextlib.ExitStack() as stack:
            part = _PartWriter(self._job, unit, self._known, Path(temp), stack)
            if unit.container is None:
                self._read_files(unit, part)
            else:
                self._read_container(unit, unit.container, part)
            return part.commit()

    def _read_files(self, unit: Unit, part: "_PartWriter") -> None:
        remote = any("://" in url for url, *_ in unit.files)
        results = (fetch.concurrently if remote else map)(
            lambda file: read_file(file[0], file[2], self._job.config), unit.files
        )
        for (url, stamp, _, group), result in zip(unit.files, results, strict=True):
            if isinstance(result, bytes):
                content = part.add_image(result, group)
            else:
                content = part.add_reject(short_hash(f"{url}\0{stamp}".encode()), *result)
            part.tables["seen"].add(url, stamp, content)

    def _read_container(self, unit: Unit, container: Container, part: "_PartWriter") -> None:
        config = unit.config or self._job.config
        here = self._job.working_folder
        is_pipe = container.file.url.startswith(fetch.PIPE) and Path(here).is_dir()
        with contextlib.chdir(here) if is_pipe else contextlib.nullcontext():
            items = container.read(container.file, config)
            for item in _drawn(items, unit.draw) if unit.draw else items:
                place = printable(item.where)
                if isinstance(item, Reject):
                    reject = item.reason, printable(item.detail)
                    unread = None, 0, None, None
                    part.tables["packed"].add(unit.name, place, place, *unread, *reject, 0)
                    continue
                assert isinstance(item.image, bytes)
                part.tables["packed"].add(
                    *(unit.name, place, printable(item.name or place)),
                    *stored_captions(item.captions, config.max_caption_length),
                    *(item.group, part.add_image(item.image, item.group), None, None, item.split),
                )


def read_file(url: str, size: int | None, config: DataConfig) -> bytes | tuple[str, str]:
    """An image file's bytes, or the reason and the detail of its reject."""
    try:
        if (size or 0) > config.max_record_bytes:
            raise fetch.TooLargeError
        return fetch.read_bytes(url, config.max_record_bytes)
    except fetch.TooLargeError:
        return base.TOO_LARGE, f"the file is over {config.max_record_bytes:,} bytes"
    except FileNotFoundError as error:
        if "\\udc" in url:
            return base.MALFORMED, "the file's name is not UTF-8: rename it"
        return base.MISSING, error.strerror or str(error)
    except (PermissionError, IsADirectoryError) as error:
        return base.MISSING, str(error.strerror)
    except (zipfile.BadZipFile, zlib.error) as error:
        return base.BAD_CHECKSUM, str(error)
    except fetch.RefusedError as error:
        return base.MISSING, f"HTTP {error.status}"
    except fetch.UnreachableError as error:
        if config.skip_unreachable:
            return base.UNREACHABLE, "its server kept failing"
        raise fetch.UnreachableError(
            f"{error} To go on without such files, set data.skip_unreachable=true."
        ) from None


def _drawn(items: Iterator[Record | Reject], draw: Draw) -> Iterator[Record | Reject]:
    """Not simply the first records, which in a sorted container are all of one class."""
    lowest: list[int] = []  # The ranks that are winning, negated.
    looked_at = 0
    with contextlib.closing(scratch_database()) as db:
        db.execute("CREATE TABLE drawn (rank INT, fields TEXT, image BLOB)")
        for number, item in enumerate(items, 1):
            fields: list[object]
            if isinstance(item, Record):
                image = item.image
                name = item.name
                assert isinstance(image, bytes)
                fields = [item.where, item.captions, item.group, item.name, {}, item.split]
            else:
                image = None
                name = None
                fields = [item.where, item.reason, item.detail]
            own = rank(printable(name or item.where))
            if len(lowest) < draw.keep or own < -lowest[0]:
                (heapq.heappush if len(lowest) < draw.keep else heapq.heapreplace)(lowest, -own)
                db.execute("INSERT INTO drawn VALUES (?, ?, ?)", [own, json.dumps(fields), image])
            looked_at += max(1, len(image or b"") // _BYTES_PER_RECORD_LOOKED_AT)
            if looked_at >= draw.look and number >= draw.keep:
                break
        del items  # This stops a pipe's command.
        query = "SELECT fields, image FROM drawn WHERE rank <= ? ORDER BY rowid"
        for text, image in db.execute(query, [-lowest[0] if lowest else 0]):
            where, *rest = json.loads(text)
            yield Reject(where, *rest) if image is None else Record(where, image, *rest)


def _has_colour_profile(data: bytes, max_pixels: int) -> bool:
    with contextlib.suppress(images.ImageError):
        return images.needs_srgb_conversion(images.open_image(data, max_pixels))
    return False


def _is_ready(data: bytes, picture: Picture) -> bool:
    """Whether a file is a JPEG of just these pixels, which compressing again could only harm."""
    if picture.format != "JPEG" or picture.size[::-1] != picture.pixels.shape[:2]:
        return False
    return np.array_equal(codecs.decode(data, picture.pixels.shape), picture.pixels)


class _PartWriter:
    def __init__(
        self, job: Job, unit: Unit, known: np.ndarray, temp: Path, stack: contextlib.ExitStack
    ) -> None:
        self._job = job
        self._unit = unit
        self._known = known
        self._temp = temp
        self._stack = stack
        self._config = job.config
        self._policy = job.config.policy
        self._folder = storage.join(job.folder, unit.key)
        self.tables = {
            name: ParquetRows(temp / f"{name}.parquet", schema) for name, schema in TABLES.items()
        }
        if job.payload == "preview":
            self.tables[FINGERPRINTS] = ParquetRows(temp / "prints.parquet", FINGERPRINTS_SCHEMA)
        self._open: dict[bool, TarWriter] = {}
        self._tars: list[Tar] = []
        self._recent: set[str] = set()
        self._previews: list[int] = []
        self._num_decoded = 0

    def add_reject(self, content: str, reason: str, detail: str) -> str:
        self.tables["contents"].add(content, *[None] * 7, reason, printable(detail), None)
        return content

    def add_image(self, data: bytes, group: str | None) -> str:
        """Decode and store an image file, unless that was done before, and return its hash."""
        # The first release knew a file by its bytes alone, and left its colours unconverted.
        converts = _has_colour_profile(data, self._config.max_pixels)
        content = short_hash(data + b"sRGB" if converts else data)
        if self._is_known(content):
            return content
        if len(data) > self._config.max_record_bytes:
            return self.add_reject(content, base.TOO_LARGE, f"the image has {len(data):,} bytes")
        self._num_decoded += 1
        try:
            picture = read_picture(data, self._config, self._job.payload)
            name, payload = self._member(picture, data, content)
        except images.ImageError as error:
            return self.add_reject(content, error.reason, error.detail)
        if self._job.payload == "preview":
            self.tables[FINGERPRINTS].add(picture.id, fingerprint(picture.whole))
        place: tuple[object, ...] = (None,) * 4
        if self._job.payload != "preview" or self._wins_a_preview(picture.id):
            tar = self._tar(self._is_held_out(picture.id, group))
            place = tar.add(name, payload)
            if self._job.payload == "pixels":
                original = *picture.whole.size, picture.format in _LOSSLESS_FORMATS
                tar.add_thumbnail(place[1], shrink(picture.pixels), original)
        row = picture.id, *picture.size, *place, None, None, picture.srgb
        self.tables["contents"].add(content, *row)
        return content

    def commit(self) -> int:
        self._tars += [writer.finish(self._folder) for writer in self._open.values()]
        files, tars = describe_tars(self._tars)
        for name, table in self.tables.items():
            path = table.close()
            if table.count:
                files[name] = store(self._folder, path.name, path)
        Manifest(
            self._folder, PART_KIND, self._unit.key, files=files, details={"tars": tars}
        ).commit()
        return self._num_decoded

    def _member(self, picture: Picture, data: bytes, content: str) -> tuple[str, bytes]:
        """The name and the bytes that go into the tar."""
        name = picture.srgb or picture.id
        payload = self._job.payload
        if payload == "png":
            return f"{name}.png", images.encode_png(picture.pixels)
        if payload == "original":
            suffix = _PORTABLE_FORMATS.get(picture.format)
            return f"{content}.{suffix or 'png'}", data if suffix else self._as_png(data)
        codec = {"view": "jpeg", "preview": "raw"}.get(payload, self._config.codec)
        suffix, stored = codecs.encode(picture.pixels, codec)
        if payload == "pixels" and codec == "jpeg" and len(data) < len(stored):
            stored = data if _is_ready(data, picture) else stored
        return f"{name}.{suffix}", stored

    def _is_known(self, content: str) -> bool:
        if content in self._recent:
            return True
        if len(self._recent) >= _REMEMBERED_CONTENTS:
            self._recent.clear()
        self._recent.add(content)
        if not len(self._known):
            return False
        at = self._known.searchsorted(content.encode())
        return bool(at < len(self._known) and self._known[at] == content.encode())

    def _as_png(self, data: bytes) -> bytes:
        image = images.open_image(data, self._config.max_pixels)
        whole = dataclasses.replace(self._policy, size=max(image.size))
        return images.encode_png(images.decode_image(image, whole))

    def _wins_a_preview(self, image_id: str) -> bool:
        """The images with the lowest hashes are a fair draw, and every unit agrees on them."""
        own = -split_score(image_id, None)
        if len(self._previews) < NUM_PREVIEWS:
            heapq.heappush(self._previews, own)
            return True
        return heapq.heappushpop(self._previews, own) != own

    def _is_held_out(self, image_id: str, group: str | None) -> bool:
        """The indexes decide the split. Tars follow it so that evaluation fetches few bytes."""
        if self._config.eval_source is not None or self._job.payload == "view":
            return self._unit.held_out
        return split_score(image_id, group) < self._config.eval_fraction * RANKS

    def _tar(self, held_out: bool) -> TarWriter:
        writer = self._open.get(held_out)
        if writer and writer.num_records >= self._config.images_per_shard:
            self._tars.append(self._open.pop(held_out).finish(self._folder))
        if held_out not in self._open:
            name = f"{self._unit.key}-{len(self._tars) + len(self._open)}"
            self._open[held_out] = TarWriter(name, self._temp / name, held_out)
            self._stack.callback(self._open[held_out].stream.close)
        return self._open[held_out]
