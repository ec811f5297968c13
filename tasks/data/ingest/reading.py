"""Reading a dataset into a ledger: list its files, scan its rows, and have workers decode them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from infra import images, storage
from infra.errors import UserError
from infra.progress import Progress, no_progress
from infra.runtime.mapping import Mapper
from infra.storage import fetch, integrity
from infra.storage.manifest import Manifest, digest, store
from tasks.data.config import DataConfig
from tasks.data.ingest.decoding import Payload
from tasks.data.ingest.ledger import Ledger, LedgerSource, SourcePool
from tasks.data.ingest.rows import HELD_OUT
from tasks.data.ingest.split import add_with_given_split
from tasks.data.ingest.worker import (
    ContainerUnit,
    DecodeJob,
    FileUnit,
    Subsample,
    Unit,
    write_part,
)
from tasks.data.scratch import printable, scratch_database
from tasks.data.shards import format1
from tasks.data.shards.tars import tars_of
from tasks.data.sources import registry
from tasks.data.sources.base import IMAGE_SUFFIXES, Container
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.fields import uncaptioned
from tasks.data.sources.listing import Listing, Source, expand, list_source

VERSION = 1  # Raising this discards every stored shard.
_READERS = 3  # Raise this when some files would be read differently. The rest stay cached.

# With `max_samples`: how many containers to open, and how many records to look at in all.
_MIN_CONTAINERS_OPENED = 64
_SAMPLES_PER_CONTAINER = 500
_RECORDS_LOOKED_AT = 100_000
# A camera's raw files often lie beside their JPEGs, so these are counted and not rejected.
_UNREAD_IMAGES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".dcm", ".dds", ".eps", ".exr", ".hdr", ".ico", ".pcx", ".psd", ".tga", ".xcf"),
)
_IMAGE_SETTINGS = ("max_pixels", "max_record_bytes", "skip_unreachable")
_CAPTION_SETTINGS = (
    *("image_column", "caption_column", "caption_template", "group_column"),
    *("max_caption_length", "encoding", "format", "caption_per_line"),
)


def reader_versions() -> list[object]:
    """List what decides how a source is read, beside its files and the settings."""
    return [_READERS, images.reads_heic()]


def image_settings(config: DataConfig) -> dict[str, object]:
    """Pick the settings that decide what an image file becomes."""
    limits = {name: getattr(config, name) for name in _IMAGE_SETTINGS}
    return limits | {"policy": config.policy.as_json()} | format1.later_settings(config)


def caption_settings(config: DataConfig) -> dict[str, object]:
    """Pick the settings that decide what a row's fields become."""
    settings = {name: getattr(config, name) for name in _CAPTION_SETTINGS}
    if config.keep_uncaptioned:
        settings["keep_uncaptioned"] = True
    if config.pool_splits:
        settings["pool_splits"] = True
    if config.trigger is not None:
        settings["trigger"] = config.trigger
    return settings


def container_name(container: Container, subsample: Subsample | None, config: DataConfig) -> str:
    """Name the unit that reads a container, by all that decides which records it gives."""
    file = container.file
    limits = subsample and dataclasses.astuple(subsample)
    return digest([file.name, file.url, file.stamp, limits, caption_settings(config)])


def source_entries(config: DataConfig) -> list[list[str]]:
    """Check the settings, and expand the source and then `eval_source`, if there is one."""
    if config.source is None:
        raise UserError("No data were given. Pass --data SOURCE, or set data.source.")
    try:
        _ = config.policy
    except ValueError as error:
        raise UserError(f"Check data.image_size, channels, fit and background. {error}") from None
    for encoding in [config.encoding, *(each.encoding for each in config.named_sources)]:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding is {encoding!r}, which Python does not know. Try cp1252 or gbk."
            ) from None
    source = config.source
    paths = source if isinstance(source, str) else [getattr(e, "path", str(e)) for e in source]
    return [expand(each) for each in (paths, config.eval_source) if each is not None]


@contextlib.contextmanager
def open_dataset(
    config: DataConfig, folder: str | None, *, allow_pipe: bool
) -> Iterator["DatasetReader"]:
    """List a dataset's files. Parts will be written under `folder`, or else kept only meanwhile."""
    with contextlib.ExitStack() as cleanup:
        db = cleanup.enter_context(contextlib.closing(scratch_database()))
        temp = cleanup.enter_context(tempfile.TemporaryDirectory())
        cleanup.callback(fetch.close_archives)
        # Arrow's own allocator holds on to what is freed, which adds a tenth to the peak memory.
        cleanup.callback(pa.set_memory_pool, pa.default_memory_pool())
        pa.set_memory_pool(pa.system_memory_pool())
        folder = folder or storage.join(temp, "shards")
        catalog = Catalog(db)
        list_files = functools.partial(
            list_source,
            catalog,
            allow_pipe=allow_pipe,
            version="" if config.version is None else str(config.version),
            skip={folder, storage.join(folder, ".."), str(storage.home())},  # Our own files.
        )
        numbers = itertools.count()
        listed = list(_list_sources(config, lambda entries: list_files(entries, numbers)))
        ledger = Ledger(db, config, [source for source, _ in listed])
        yield DatasetReader(ledger, catalog, [files for _, files in listed], folder, Path(temp))


def _list_sources(
    config: DataConfig, list_files: Callable[[list[str]], Source]
) -> Iterator[tuple[LedgerSource, Source]]:
    """Yield each source with its files.

    Entries without settings of their own are listed together, and each listing counts as a source.
    """
    for held_out, entries in enumerate(source_entries(config)):
        if config.named_sources and not held_out:
            for each in config.named_sources:
                name = printable(each.name)
                own_config = config.for_source(each)
                source = LedgerSource(name, own_config, False, f"{name}/", each.max_samples)
                yield source, list_files(expand(each.path))
            continue
        whole = list_files(entries)
        # A glob that matched nothing is among the missing files, which go with the last listing.
        listings = [each for each in whole.listings if not whole.missing or each.count()]
        for listing in listings:
            missing = whole.missing if listing is listings[-1] else []
            source = LedgerSource(printable(listing.label), config, bool(held_out))
            yield source, Source([listing], missing)


@dataclasses.dataclass
class DatasetReader:
    """Fills a ledger from a dataset whose files have been listed."""

    ledger: Ledger
    catalog: Catalog
    sources: list[Source]
    """The files of each of the ledger's sources."""
    folder: str
    temp: Path
    num_decoded: int = 0
    parts: list[Manifest] = dataclasses.field(default_factory=list)
    """Those that `decode` has put into the ledger."""

    def scan(self, progress: Progress = no_progress) -> None:
        """Read the captions, and give the ledger a row for each image file, and the containers."""
        ledger = self.ledger
        progress(0, None, "reading captions")
        self.catalog.index()
        with_uncaptioned: list[tuple[int, Listing]] = []
        for number, source in enumerate(self.sources):
            for listing in source.listings:
                if source.missing and not listing.count():  # It is a glob among the missing.
                    continue
                if self._scan_listing(listing, number) not in ("manifest", "coco"):
                    continue
                if ledger.sources[number].config.takes_uncaptioned:
                    with_uncaptioned.append((number, listing))
                else:
                    self._note_unnamed_images(listing, number)
            if source.missing:
                ledger.add_scanned(source.missing, number)
                names = ", ".join(each.where for each in source.missing[:10])
                ledger.notes.append(
                    f"{len(source.missing):,} of the source's files are missing: {names}"
                )
        # These come last, since another source's table may name the same files.
        for number, listing in with_uncaptioned:
            config = ledger.sources[number].config
            last_row = ledger.last_row
            records = (uncaptioned(file, config) for file in listing.images())
            add_with_given_split(ledger, records, listing, number)
            ledger.drop_repeats(after=last_row)
        if ledger.config.eval_source is not None:  # It takes the place of the source's own.
            ledger.db.execute("DELETE FROM rows WHERE grp = ?", [HELD_OUT])
        for pool in ledger.pools():
            if not ledger.containers_in(pool):
                ledger.keep_lowest_ranks(pool)
        if ledger.known_rows:
            ledger.known_rows.end_scan()

    def decode(
        self,
        payload: Payload,
        mapper: Mapper,
        progress: Progress = no_progress,
        checked: Iterable[Manifest] = (),
    ) -> None:
        """Give every row its content, decoding only what the ledger does not know yet.

        `checked` are parts that `tessera check` wrote, when the source may have been different.
        """
        ledger = self.ledger
        adopted = ledger.adopt_parts(checked)
        self.parts += adopted
        write_parts = functools.partial(self._write_parts, payload, mapper, progress)

        ledger.match_files()
        reused_parts = write_parts(*self._file_units())
        if reused_parts:  # What failed to download for a run that was stopped gets another try.
            ledger.forget_failures(among="todo")
            ledger.match_files()
            write_parts(*self._file_units(salt=uuid.uuid4().hex))
        ledger.match_files()

        # With `max_samples`, more of the containers is read until it has given enough records.
        effort = 1
        pools = ledger.pools()
        while True:
            units = [unit for pool in pools for unit in self._container_units(pool, effort)]
            unread = {unit.name: unit for unit in units if not self._count_records(unit)}
            write_parts(len(unread), unread.values())
            if all(self._has_enough_records(pool, units) for pool in pools):
                break
            effort *= 2
        for unit in units:
            ledger.add_packed(unit.name, unit.source)
        if units:
            for pool in pools:
                ledger.keep_lowest_ranks(pool)
        ledger.drop_unused(name for part in adopted for name in tars_of(part))

    def _scan_listing(self, listing: Listing, source: int) -> str:
        """Add a listing's rows and containers to the ledger, and return the name of its format."""
        ledger = self.ledger
        config = ledger.sources[source].config
        name = registry.detect(listing, config)
        num_containers = len(ledger.containers)
        listing.known_rows = ledger.known_rows
        listing.source_number = source
        items = registry.FORMATS[name].scan(listing, config)
        add_with_given_split(ledger, items, listing, source)

        if name not in ("manifest", "coco"):
            listing.pass_over("images of kinds that are not read", listing.files(*_UNREAD_IMAGES))
        if name not in ledger.formats:
            ledger.formats.append(name)
        listing.credit(*(each.file for _, each in ledger.containers[num_containers:]))
        ledger.captions_from += listing.captions_from
        num_unlisted = listing.num_caption_files - len(listing.captions_from)
        if num_unlisted > 0:
            ledger.captions_from.append(f"{num_unlisted:,} more")
        ledger.notes += listing.notes
        ledger.passed_over += listing.passed_over.values()
        return name

    def _note_unnamed_images(self, listing: Listing, source: int) -> None:
        query = "SELECT count(DISTINCT coalesce(url, place)) FROM rows WHERE source = ?"
        count = listing.count(*IMAGE_SUFFIXES) - self.ledger.scalar(query, source)
        if known_rows := self.ledger.known_rows:
            query = "SELECT DISTINCT rank FROM rows WHERE source = ? AND url NOT NULL"
            ranks = (rank for (rank,) in self.ledger.db.execute(query, [source]))
            count -= known_rows.count_unread_images(source, ranks)
        if count > 0:
            self.ledger.passed_over.append(
                f"images that are named by no row: at least {count:,} in {listing.label}"
            )

    def _file_units(self, salt: str = "") -> tuple[int, Iterator[Unit]]:
        """Deal the unread files into units, and return how many there are and the units.

        Files go by the hash of their name, which mixes classes and ignores the order of the rows.
        A `salt` gives the units names that no stored part has.
        """
        db = self.ledger.db
        size = self.ledger.config.images_per_shard
        db.execute("DROP TABLE IF EXISTS todo")
        db.execute(
            "CREATE TABLE todo AS SELECT min(held_out) AS held_out, url, stamp, size, "
            "min(grp) AS grp FROM rows WHERE url NOT NULL AND content IS NULL "
            "GROUP BY url ORDER BY 1, min(rank)"
        )
        sides = db.execute(
            "SELECT held_out, min(rowid), max(rowid) FROM todo GROUP BY 1 ORDER BY 1"
        )
        spans = [
            (held_out, start, min(start + size - 1, last))
            for held_out, first, last in sides
            for start in range(first, last + 1, size)
        ]

        def make_unit(held_out: int, first: int, last: int) -> Unit:
            query = "SELECT url, stamp, size, grp FROM todo WHERE rowid BETWEEN ? AND ?"
            files = db.execute(query, [first, last]).fetchall()
            return FileUnit(digest(files) + salt, bool(held_out), files)

        return len(spans), itertools.starmap(make_unit, spans)

    def _container_units(self, pool: SourcePool, effort: int) -> Iterator[ContainerUnit]:
        """Make a unit of each container in a pool, or with a limit of an even spread of them."""
        containers = self.ledger.containers_in(pool)
        subsamples: list[Subsample | None] = [None] * len(containers)
        if pool.max_samples and containers:
            enough = max(_MIN_CONTAINERS_OPENED, pool.max_samples // _SAMPLES_PER_CONTAINER)
            count = min(len(containers), effort * enough)
            containers = [containers[n * len(containers) // count] for n in range(count)]
            # Each gives records in proportion to its size, and a tenth more to be on the safe side.
            sizes = [container.file.size or 1 for _, container in containers]
            records_per_byte = 1.1 * effort * pool.max_samples / sum(sizes)
            look_at = _RECORDS_LOOKED_AT // count
            subsamples = [Subsample(math.ceil(records_per_byte * size), look_at) for size in sizes]
        for (number, container), subsample in zip(containers, subsamples, strict=True):
            source = self.ledger.sources[number]
            name = container_name(container, subsample, source.config)
            yield ContainerUnit(name, source.held_out, container, subsample, number, source.config)

    def _count_records(self, unit: ContainerUnit) -> int:
        return self.ledger.scalar("SELECT count(*) FROM packed WHERE unit = ?", unit.name)

    def _has_enough_records(self, pool: SourcePool, units: list[ContainerUnit]) -> bool:
        """Say whether a pool's containers have given `max_samples` records, or all they have."""
        counts = [
            (self._count_records(unit), unit.subsample.keep)
            for unit in units
            if unit.subsample and unit.source in pool.sources
        ]
        if not pool.max_samples or sum(found for found, _ in counts) >= pool.max_samples:
            return True
        all_were_opened = len(counts) == len(self.ledger.containers_in(pool))
        return all_were_opened and all(found < asked_for for found, asked_for in counts)

    def _write_parts(
        self,
        payload: Payload,
        mapper: Mapper,
        progress: Progress,
        num_units: int,
        units: Iterable[Unit],
    ) -> bool:
        """Have workers write each unit's part, and load the parts into the ledger in order.

        Return whether an earlier run had left any of them.
        """
        if not num_units:
            return False
        config = self.ledger.config
        known = None
        known_path = self.temp / "known.npy"
        if self.ledger.write_known_contents(known_path):
            known = store(storage.join(self.folder, "known"), known_path.name, known_path)
        parts_folder = storage.join(self.folder, "parts")
        job = DecodeJob(config, parts_folder, payload, known, storage.absolute("."))
        # All that a part depends on beside its unit.
        context = [
            VERSION,
            reader_versions(),
            payload,
            image_settings(config),
            config.images_per_shard,
            config.eval_source is None and config.eval_fraction,
            known and known.sha256,
        ]
        uris = []
        num_reused = 0

        def unfinished() -> Iterator[tuple[str, Unit]]:
            nonlocal num_reused
            for unit in units:
                key = digest([context, unit.name, unit.held_out])
                uris.append(storage.join(parts_folder, key))
                part = Manifest.find(uris[-1])
                if part is None or integrity.damaged(part.files.values()):
                    yield key, unit
                else:
                    num_reused += 1

        progress(0, num_units, "decoding")
        worker = functools.partial(write_part, job)
        results = mapper(lambda: worker, unfinished())
        try:
            for num_written, num_decoded in enumerate(results, 1):
                self.num_decoded += num_decoded
                progress(num_written + num_reused, num_units, f"{self.num_decoded:,} decoded")
        finally:
            if hasattr(results, "close"):
                results.close()  # This ends the workers.
        for uri in uris:
            self.parts.append(Manifest.load(uri))
            self.ledger.load_part(self.parts[-1])
        return num_reused > 0
