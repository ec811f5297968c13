"""Reading a dataset into a ledger: list it, scan it, and have workers decode what is new."""

import contextlib
import dataclasses
import functools
import itertools
import math
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from infra import images, storage
from infra.errors import UserError
from infra.progress import Progress, no_progress
from infra.runtime.mapping import Mapper
from infra.storage import fetch
from infra.storage.manifest import File, Manifest, digest, store
from tasks.data.config import DataConfig
from tasks.data.ingest.decoding import Decoder, Draw, Job, Unit
from tasks.data.ingest.ledger import Ledger, LedgerSource, Pool
from tasks.data.ingest.unit_outputs import lost_files
from tasks.data.scratch import printable, scratch_database
from tasks.data.shards.pixels import Payload
from tasks.data.sources import registry
from tasks.data.sources.base import IMAGE_SUFFIXES, Container
from tasks.data.sources.catalog import Catalog
from tasks.data.sources.listing import Listing, Source, expand, list_source

VERSION = 1  # Raising this discards every stored shard.
_READERS = 2  # Raise this when some files would be read differently. The rest stay cached.

# With `max_samples`: how many containers to open, and how many records to look at in all.
_CONTAINERS_DRAWN = 64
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


def readers() -> list[object]:
    """What, beside the files and the settings, decides how a source is read."""
    return [_READERS, images.reads_heic()]


def image_settings(config: DataConfig) -> dict[str, object]:
    """The settings that decide what an image file becomes."""
    limits = {name: getattr(config, name) for name in _IMAGE_SETTINGS}
    return limits | {"policy": config.policy.as_json()} | config.newer_settings


def caption_settings(config: DataConfig) -> dict[str, object]:
    """The settings that decide what a row's fields become."""
    settings = {name: getattr(config, name) for name in _CAPTION_SETTINGS}
    return settings | ({"keep_uncaptioned": True} if config.keep_uncaptioned else {})


def entries_of(config: DataConfig) -> list[list[str]]:
    """What the source, and then `eval_source` if there is one, expand to."""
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
def open_reading(config: DataConfig, folder: str, *, allow_pipe: bool) -> Iterator["Reading"]:
    """List the sources. Parts will be written under `folder`."""
    with contextlib.closing(scratch_database()) as db, tempfile.TemporaryDirectory() as temp:
        try:
            catalog = Catalog(db)
            numbers = itertools.count()
            ours = {folder, storage.join(folder, ".."), str(storage.home())}
            version = "" if config.version is None else str(config.version)

            def listed(entries: list[str]) -> Source:
                return list_source(
                    catalog, entries, numbers, allow_pipe=allow_pipe, version=version, skip=ours
                )

            ledger = Ledger(db, config)
            sources = list(_sources(config, listed))
            ledger.sources = [each for each, _ in sources]
            yield Reading(ledger, catalog, [each for _, each in sources], folder, Path(temp))
        finally:
            fetch.close_archives()


def _sources(
    config: DataConfig, listed: Callable[[list[str]], Source]
) -> Iterator[tuple[LedgerSource, Source]]:
    """A plain list is listed as a whole, and then each of its listings counts as a source."""
    for held_out, entries in enumerate(entries_of(config)):
        if config.named_sources and not held_out:
            for each in config.named_sources:
                name = printable(each.name)
                own = config.for_source(each)
                source = LedgerSource(name, own, False, f"{name}/", each.max_samples)
                yield source, listed(expand(each.path))
            continue
        whole = listed(entries)
        # A glob that matched nothing is among the missing.
        listings = [each for each in whole.listings if not whole.missing or each.count()]
        for listing in listings:
            missing = whole.missing if listing is listings[-1] else []
            source = LedgerSource(printable(listing.label), config, bool(held_out))
            yield source, Source([listing], missing)


@dataclasses.dataclass
class Reading:
    ledger: Ledger
    catalog: Catalog
    sources: list[Source]
    folder: str
    temp: Path
    num_decoded: int = 0

    def scan(self, progress: Progress = no_progress) -> None:
        """Fill the ledger with a row for each image's file, and with the containers."""
        ledger = self.ledger
        progress(0, None, "reading captions")
        self.catalog.index()
        tables: list[tuple[int, Listing]] = []
        for number, source in enumerate(self.sources):
            config = ledger.sources[number].config
            for listing in source.listings:
                if not listing.count() and source.missing:  # A glob that is among the missing.
                    continue
                name = registry.detect(listing, config)
                num_before = len(ledger.containers)
                ledger.add_scan(registry.FORMATS[name].scan(listing, config), number)
                ledger.formats = list(dict.fromkeys([*ledger.formats, name]))
                listing.credit(*(each.file for _, each in ledger.containers[num_before:]))
                more = listing.num_caption_files - len(listing.captions_from)
                ledger.captions_from += listing.captions_from + [f"{more:,} more"] * (more > 0)
                ledger.notes += listing.notes
                if name in ("manifest", "coco") and config.keep_uncaptioned:
                    tables.append((number, listing))
                elif name in ("manifest", "coco"):
                    self._note_unnamed(listing.count(*IMAGE_SUFFIXES), listing.label, number)
                elif num_unread := listing.count(*_UNREAD_IMAGES):
                    example = next(listing.files(*_UNREAD_IMAGES)).name
                    ledger.notes.append(
                        f"Images of kinds that are not read: {num_unread:,}, such as {example}."
                    )
            ledger.add_scan(source.missing, number)
            if source.missing:
                names = ", ".join(each.where for each in source.missing[:10])
                ledger.notes.append(
                    f"{len(source.missing):,} of the source's files are missing: {names}"
                )
        for number, listing in tables:  # Last, since another source's table may name them.
            ledger.add_unnamed(listing.files(*IMAGE_SUFFIXES), number)
        for pool in ledger.pools():
            if not _containers_of(ledger, pool):
                ledger.keep_lowest_ranks(pool)

    def decode(self, payload: Payload, mapper: Mapper, progress: Progress = no_progress) -> None:
        """Give every row its content, decoding only what the ledger does not know yet."""
        ledger = self.ledger
        config = self.ledger.config
        job = Job(config, storage.join(self.folder, "parts"), payload, None, storage.absolute("."))
        run = functools.partial(self._run, job, mapper, progress)
        ledger.match_files()
        if run(*self._file_units()):  # What failed in an earlier run's parts gets another try.
            ledger.forget_failures(among="todo")
            ledger.match_files()
            run(*self._file_units(salt=uuid.uuid4().hex))
        ledger.match_files()
        for effort in (2**power for power in itertools.count()):
            units = [
                unit for pool in ledger.pools() for unit in _container_units(ledger, pool, effort)
            ]
            new = {
                unit.name: unit
                for unit in units
                if not ledger.one("SELECT EXISTS (SELECT 1 FROM packed WHERE unit = ?)", unit.name)
            }
            run(len(new), new.values())
            if self._are_enough(units):
                break
        for unit in units:
            ledger.add_packed(unit.name, unit.source)
        for pool in ledger.pools() if units else ():
            ledger.keep_lowest_ranks(pool)

    def _note_unnamed(self, num_images: int, label: str, source: int) -> None:
        query = "SELECT count(DISTINCT coalesce(url, place)) FROM rows WHERE source = ?"
        named = self.ledger.one(query, source)
        if num_images > named:
            self.ledger.notes.append(
                f"At least {num_images - named:,} of the images in {label} are named by no row."
            )

    def _file_units(self, salt: str = "") -> tuple[int, Iterator[Unit]]:
        """Files go by the hash of their name, which mixes classes and ignores the rows' order."""
        db = self.ledger.db
        size = self.ledger.config.images_per_shard
        db.execute("DROP TABLE IF EXISTS todo")
        db.execute(
            "CREATE TABLE todo AS SELECT min(held_out) AS held_out, url, stamp, size, "
            "min(grp) AS grp FROM rows WHERE url NOT NULL AND content IS NULL "
            "GROUP BY url ORDER BY 1, min(rank)"
        )
        counts = db.execute("SELECT held_out, count(*) FROM todo GROUP BY 1 ORDER BY 1").fetchall()

        def units() -> Iterator[Unit]:
            query = "SELECT url, stamp, size, grp FROM todo WHERE rowid > ? AND rowid <= ?"
            first = 0
            for held_out, count in counts:
                for start in range(first, first + count, size):
                    files = db.execute(query, [start, min(start + size, first + count)]).fetchall()
                    yield Unit(digest(files) + salt, bool(held_out), tuple(files))
                first += count

        return sum(math.ceil(count / size) for _, count in counts), units()

    def _run(
        self, job: Job, mapper: Mapper, progress: Progress, total: int, units: Iterable[Unit]
    ) -> bool:
        """Have each unit's part made and load them in order. Say if an earlier run left any."""
        if not total:
            return False
        config = job.config
        known = self._store_known()
        context = [
            *(VERSION, readers(), job.payload, image_settings(config), config.images_per_shard),
            *(config.eval_source is None and config.eval_fraction, known and known.sha256),
        ]
        uris: list[str] = []
        done = 0
        reused = False

        def unfinished() -> Iterator[Unit]:
            nonlocal done, reused
            for unit in units:
                unit = dataclasses.replace(unit, key=digest([context, unit.key, unit.held_out]))
                uris.append(storage.join(job.folder, unit.key))
                part = Manifest.find(uris[-1])
                if part is None or lost_files(part.files.values()):
                    yield unit
                else:
                    done = done + 1
                    reused = True

        progress(0, total, "decoding")
        make_worker = functools.partial(Decoder, dataclasses.replace(job, known=known))
        results = mapper(make_worker, unfinished())
        try:
            for num_decoded in results:
                done += 1
                self.num_decoded += num_decoded
                progress(done, total, f"{self.num_decoded:,} decoded")
        finally:
            getattr(results, "close", lambda: None)()  # This ends the workers.
        for uri in uris:
            self.ledger.absorb(Manifest.load(uri))
        return reused

    def _store_known(self) -> File | None:
        path = self.ledger.write_known(self.temp / "known.npy")
        return store(storage.join(self.folder, "known"), path.name, path) if path else None

    def _are_enough(self, units: list[Unit]) -> bool:
        """Whether each pool has given `max_samples` records, or all that it has."""
        for pool in self.ledger.pools():
            own = [(e.draw, e.name) for e in units if e.draw and e.source in pool.sources]
            query = "SELECT count(*) FROM packed WHERE unit = ?"
            counts = [(self.ledger.one(query, name), draw.keep) for draw, name in own if draw]
            if not counts or sum(n for n, _ in counts) >= (pool.max_samples or 0):
                continue
            num_containers = len(_containers_of(self.ledger, pool))
            if len(own) < num_containers or any(count >= keep for count, keep in counts):
                return False
        return True


def _containers_of(ledger: Ledger, pool: Pool) -> list[tuple[int, Container]]:
    own = set(pool.sources)
    return [(source, each) for source, each in ledger.containers if source in own]


def _container_units(ledger: Ledger, pool: Pool, effort: int) -> Iterator[Unit]:
    """A unit for each container; with `max_samples`, for an even spread of them."""
    containers = _containers_of(ledger, pool)
    draws: list[Draw | None] = [None] * len(containers)
    if pool.max_samples and containers:
        count = min(len(containers), effort * max(_CONTAINERS_DRAWN, pool.max_samples // 500))
        containers = [containers[n * len(containers) // count] for n in range(count)]
        sizes = [each.file.size or 1 for _, each in containers]
        wanted = 1.1 * effort * pool.max_samples / sum(sizes)
        draws = [Draw(math.ceil(wanted * size), _RECORDS_LOOKED_AT // count) for size in sizes]
    for (number, container), draw in zip(containers, draws, strict=True):
        source = ledger.sources[number]
        name = unit_name(container, draw, source.config)
        yield Unit(name, source.held_out, (), container, name, draw, number, source.config)


def unit_name(container: Container, draw: Draw | None, config: DataConfig) -> str:
    file = container.file
    drawn = draw and dataclasses.astuple(draw)
    return digest([file.name, file.url, file.stamp, drawn, caption_settings(config)])
