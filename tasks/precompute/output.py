"""A destination that is filled a shard at a time, and picks up where it was left.

The layouts belong to other programs, so shards cannot be named after their content. Instead each
has a manifest of its own under `.tessera`, whose key hashes the shard's rows, the models and the
settings. That manifest goes before its files are overwritten, and comes back after them.
"""

import collections
import dataclasses
import hashlib
import json
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from infra import storage
from infra.errors import UserError
from infra.progress import Progress
from infra.storage import integrity
from infra.storage.manifest import MANIFEST, File, Manifest, digest, file_sha256
from tasks.artifacts.parts import complete_parts, find_readable
from tasks.data.formats.common import PARTS
from tasks.data.sources.base import Reject
from tasks.jobs.encoder_workers import encoder_workers
from tasks.precompute.inputs import Inputs, MdsSample
from tasks.precompute.plan import Plan

REJECTS = "rejects.jsonl"
_MAX_PART_BYTES = 64 * 2**20  # A part's input is sent to its worker whole.
_EXAMPLES = 5
_GIVE_UP = 1000  # After so many rejects with nothing kept, the rest is not read.
_HALF_WRITTEN = r"\.[0-9a-f]{32}\.part"


@dataclass(frozen=True)
class Part:
    """The rows of one shard. `manifest` is what the worker fills in and commits."""

    dest: str
    folder: str
    number: int
    rows: list[MdsSample]
    manifest: Manifest

    def finish(
        self,
        files: Mapping[str, bytes],
        metrics: Mapping[str, int],
        rejects: Sequence[Reject] = (),
        **details: Any,
    ) -> Manifest:
        """Write files, by their paths from the part's folder, and record the shard as done."""
        stored = {}
        for name, data in files.items():
            url = storage.join(self.dest, self.folder, name)
            storage.write_bytes(url, data)
            sha256 = hashlib.sha256(data).hexdigest()
            stored[posixpath.join(self.folder, name)] = File(url, len(data), sha256)
        details |= {"folder": self.folder, "rejects": list(map(dataclasses.asdict, rejects))}
        counts: dict[str, float] = {"kept": len(self.rows) - len(rejects), **metrics}
        return dataclasses.replace(
            self.manifest, files=stored, metrics=counts, details=details
        ).commit()


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    num_computed: int
    """How many shards this run made. The others were there already."""
    notes: list[str]


class _Counts:
    """Adds up what the shards kept and rejected, and writes each reject to a log."""

    def __init__(self, log: IO[str], max_reject_rate: float) -> None:
        self.totals = collections.Counter(kept=0, rejected=0)
        self._log = log
        self._max_reject_rate = max_reject_rate
        self._examples: list[Reject] = []

    def add_reject(self, reject: Reject) -> None:
        self._log.write(json.dumps(dataclasses.asdict(reject)) + "\n")
        self.totals["rejected"] += 1
        if len(self._examples) < _EXAMPLES:
            self._examples.append(reject)

    def add_shard(self, shard: Manifest) -> None:
        self.totals.update(shard.metrics)
        for each in shard.details["rejects"]:
            self.add_reject(Reject(**each))
        if not self.totals["kept"] and self.totals["rejected"] >= _GIVE_UP:
            self.check()

    def check(self) -> None:
        """Raise if nothing was kept, or too much was rejected."""
        kept = self.totals["kept"]
        rejected = self.totals["rejected"]
        max_rate = self._max_reject_rate
        if kept and rejected <= max_rate * (kept + rejected):
            return
        if not rejected:
            raise UserError("The source has no sample. `tessera check` shows what is found there.")
        examples = "".join(f"\n  {r.where}: {r.reason} ({r.detail})" for r in self._examples)
        remedy = f"Mend them, or raise --max-reject-rate from {max_rate}" if kept else "Mend them"
        raise UserError(
            f"{rejected:,} of {kept + rejected:,} samples are unusable, such as:{examples}\n"
            f"{remedy}. `tessera check` lists them all."
        )


class Output:
    """The destination. `indexes` name the files by which others take a folder to be complete."""

    def __init__(self, dest: str, plan: Plan, indexes: Sequence[str] = ()) -> None:
        self.dest = storage.absolute(dest)
        self.shards: list[Manifest] = []
        self._plan = plan
        self._indexes = indexes
        self._withdrawn: set[str] = set()
        self._owner = storage.join(self.dest, PARTS, f"{plan.KIND}.json")
        names = [name for name in storage.list_names(self.dest) if name != ".DS_Store"]
        records = storage.list_names(storage.join(self.dest, PARTS))
        # A run may have been killed while it wrote the record of whose folder this is.
        is_unclaimed = names == [PARTS] and not any(each.endswith(".json") for each in records)
        if names and not is_unclaimed and not storage.exists(self._owner):
            raise UserError(
                f"{self.dest} holds {names[-1]}, and is not an earlier output of this command. "
                "Name a new or empty folder."
            )

    def fill(
        self,
        inputs: Inputs,
        rows: Iterable[MdsSample | Reject],
        make_worker: Callable[[], Callable[[Part], Manifest]],
        progress: Progress,
    ) -> Outcome:
        """Make the shards that are missing or out of date. The manifest is left to be committed."""
        plan = self._plan
        config = plan.config
        networks = [model.config for model in plan.models.values()]
        with tempfile.TemporaryDirectory(prefix="tessera-") as temporary:
            log_path = Path(temporary, REJECTS)
            with log_path.open("w", encoding="utf-8") as log:
                counts = _Counts(log, config.max_reject_rate)

                def count_shard(shard: Manifest) -> None:
                    counts.add_shard(shard)
                    num_read = counts.totals["kept"] + counts.totals["rejected"]
                    expected = inputs.row_counts.expected
                    progress(num_read, expected and max(expected, num_read))

                completed = complete_parts(
                    self._parts(_batches(rows, plan.shard_size, counts.add_reject)),
                    make_worker,
                    spread=encoder_workers(networks, config.precision, config.workers),
                    find=self._find_or_withdraw,
                    on_result=count_shard,
                )
            counts.check()
            url = storage.join(self.dest, PARTS, REJECTS)
            storage.upload(log_path, url)
            rejects = File(url, log_path.stat().st_size, file_sha256(log_path))

        self.shards = completed.results
        files = {name: file for shard in self.shards for name, file in shard.files.items()}
        files[REJECTS] = rejects
        metrics: dict[str, float] = dict(counts.totals)
        metrics["read"] = metrics["kept"] + metrics["rejected"]
        metrics["shards"] = len(self.shards)
        sources = {"rows": digest([shard.key for shard in self.shards])}
        key = digest([plan.recipe, sources])
        manifest = Manifest(self.dest, plan.KIND, key, sources, plan.description, files, metrics)
        return Outcome(manifest, completed.num_made, inputs.notes)

    def sweep(self, pattern: str, folders: Sequence[str] = ()) -> None:
        """Delete what earlier runs left: files in `folders` that match and belong to no shard."""
        ours = re.compile(f"{pattern}|{_HALF_WRITTEN}").fullmatch
        kept = {file.url for shard in self.shards for file in shard.files.values()}
        kept |= {storage.join(shard.uri, MANIFEST) for shard in self.shards}
        for folder in folders or [""]:
            records = [u for u in self.files(PARTS, "shards", folder) if u.endswith(MANIFEST)]
            shards = [u for u in self.files(folder) if ours(posixpath.basename(u))]
            for url in [*records, *shards]:
                if url not in kept:
                    stale = posixpath.dirname(storage.relative(url, self.dest))
                    self._withdraw("" if url in records else stale)
                    storage.remove(url)

    def files(self, *path: str) -> list[str]:
        """List the URLs of every file below a folder of the destination."""
        url = storage.join(self.dest, *path)
        return [storage.join(url, name) for name in storage.find(url)]

    def _parts(self, batches: Iterable[list[MdsSample]]) -> Iterator[Part]:
        recipe = self._plan.recipe
        kind = f"{self._plan.KIND} shard"
        numbers: collections.Counter[str] = collections.Counter()
        for batch in batches:
            folder = batch[0].folder
            number = numbers[folder]
            numbers[folder] += 1
            uri = storage.join(self.dest, PARTS, "shards", folder, f"{number:05}.shard")
            manifest = Manifest(uri, kind, digest([recipe, _rows_digest(batch)]))
            yield Part(self.dest, folder, number, batch, manifest)

    def _find_or_withdraw(self, part: Part) -> Manifest | None:
        """Return the stored shard if it is up to date and whole, or else make way for a new one."""
        wanted = part.manifest
        found = find_readable(wanted.uri)
        if found and found.key == wanted.key and not integrity.damaged(found.files.values()):
            return found
        self._withdraw(part.folder)
        storage.remove(storage.join(wanted.uri, MANIFEST))
        return None

    def _withdraw(self, folder: str) -> None:
        """Before anything changes in a folder, stop it from passing for a finished output."""
        if not self._withdrawn:
            storage.write_json(self._owner, {"kind": self._plan.KIND})
            storage.remove(storage.join(self.dest, MANIFEST))
        for each in {"", folder} - self._withdrawn:
            self._withdrawn.add(each)
            for name in self._indexes:
                storage.remove(storage.join(self.dest, each, name))


def _batches(
    rows: Iterable[MdsSample | Reject], size: int, reject: Callable[[Reject], None]
) -> Iterator[list[MdsSample]]:
    """Group the rows into shards of at most `size`, each of one folder and one schema."""
    batch: list[MdsSample] = []
    num_bytes = 0
    for row in rows:
        if isinstance(row, Reject):
            reject(row)
            continue
        if batch and (row.folder, row.columns) != (batch[0].folder, batch[0].columns):
            yield batch
            batch = []
            num_bytes = 0
        batch.append(row)
        num_bytes += sum(map(len, row.values.values()))
        if len(batch) == size or num_bytes >= _MAX_PART_BYTES:
            yield batch
            batch = []
            num_bytes = 0
    if batch:
        yield batch


def _rows_digest(rows: Sequence[MdsSample]) -> str:
    hashed = hashlib.sha256(json.dumps(list(map(dataclasses.astuple, rows[0].columns))).encode())
    for row in rows:
        for value in (row.caption.encode(), *(row.values[column.name] for column in row.columns)):
            hashed.update(len(value).to_bytes(8))
            hashed.update(value)
    return hashed.hexdigest()
