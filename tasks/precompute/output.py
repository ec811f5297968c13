"""A destination that is filled a shard at a time, and picks up where it was left.

The layouts belong to other programs, so shards cannot be named after their content. Instead each
has a manifest of its own under `.tessera`, whose key hashes the shard's rows, the models and the
settings. That manifest goes before its files are overwritten, and comes back after them.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.progress import Progress
from infra.runtime.mapping import map_shards
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest, digest, file_sha256
from tasks.data.formats.common import PARTS
from tasks.data.ingest.unit_outputs import lost_files
from tasks.data.sources.base import Reject
from tasks.precompute.inputs import Inputs, MdsSample

REJECTS = "rejects.jsonl"
_MAX_PART_BYTES = 64 * 2**20  # Of input, which is sent to its worker.
_EXAMPLES = 5
_GIVE_UP = 1000  # Rejects, with nothing kept so far.
_HALF_WRITTEN = r"\.[0-9a-f]{32}\.part"


@dataclass(frozen=True)
class Part:
    """The work order for one shard. `manifest` is what the worker fills in and commits."""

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
            storage.write_bytes(url := storage.join(self.dest, self.folder, name), data)
            sha256 = hashlib.sha256(data).hexdigest()
            stored[posixpath.join(self.folder, name)] = File(url, len(data), sha256)
        details |= {"folder": self.folder, "rejects": list(map(dataclasses.asdict, rejects))}
        counts = {"kept": len(self.rows) - len(rejects), **metrics}
        return dataclasses.replace(
            self.manifest, files=stored, metrics=dict(counts), details=details
        ).commit()


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    num_computed: int
    """Shards made by this run. The others were there already."""
    notes: list[str]


class Output:
    """`indexes` are the files by which other programs would take a folder to be complete."""

    def __init__(self, dest: str, kind: str, indexes: Sequence[str] = ()) -> None:
        self.dest = storage.absolute(dest)
        self._kind = kind
        self._indexes = indexes
        self.parts: list[Manifest] = []
        self._num_computed = 0
        self._notes: list[str] = []
        self._withdrawn: set[str] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples: list[Reject] = []
        self._owner = storage.join(self.dest, PARTS, f"{kind}.json")
        visible = [name for name in storage.list_names(self.dest) if name != ".DS_Store"]
        ours = storage.exists(self._owner) or (
            visible == [PARTS]
            and not any(
                name.endswith(".json")
                for name in storage.list_names(storage.join(self.dest, PARTS))
            )
        )
        if visible and not ours:
            raise UserError(
                f"{self.dest} holds {visible[-1]}, and is not an earlier output of this command. "
                "Name a new or empty folder."
            )

    def fill(
        self,
        inputs: Inputs,
        rows: Iterable[MdsSample | Reject],
        recipe: str,
        make_worker: Callable[[], Callable[[Part], Manifest]],
        *,
        shard_size: int,
        max_workers: int | None,
        max_reject_rate: float,
        progress: Progress,
    ) -> File:
        """Make the shards that are missing or out of date, and return the list of rejects.

        `recipe` is a digest of everything but the rows that decides a shard's content.
        """
        finished: dict[str, Manifest | None] = {}
        with tempfile.TemporaryDirectory(prefix="tessera-") as temporary:
            with (path := Path(temporary, REJECTS)).open("w", encoding="utf-8") as log:

                def reject(item: Reject) -> None:
                    log.write(json.dumps(dataclasses.asdict(item)) + "\n")
                    self._counts["rejected"] += 1
                    self._examples += [item][: _EXAMPLES - len(self._examples)]

                def done(part: Manifest) -> None:
                    finished[part.uri] = part
                    self._counts.update(part.metrics)
                    for each in part.details["rejects"]:
                        reject(Reject(**each))
                    if not self._counts["kept"] and self._counts["rejected"] >= _GIVE_UP:
                        self._check_rejects(max_reject_rate)
                    count = self._counts["kept"] + self._counts["rejected"]
                    total = inputs.tally.total
                    progress(count, total and max(total, count))

                def missing() -> Iterator[Part]:
                    for part in self._parts(rows, recipe, shard_size, reject):
                        finished[part.manifest.uri] = None
                        if found := _finished(part.manifest):
                            done(found)
                        else:
                            self._withdraw(part.folder)
                            storage.remove(storage.join(part.manifest.uri, MANIFEST))
                            yield part

                results = map_shards(make_worker, missing(), use_gpu=True, max_workers=max_workers)
                with contextlib.closing(results):  # type: ignore[type-var]
                    for result in results:
                        self._num_computed += 1
                        done(result)
            self.parts = [part for part in finished.values() if part]
            self._notes = inputs.notes
            self._check_rejects(max_reject_rate)
            storage.upload(path, url := storage.join(self.dest, PARTS, REJECTS))
            return File(url, path.stat().st_size, file_sha256(path))

    def sweep(self, pattern: str, folders: Sequence[str] = ()) -> None:
        """Delete what earlier runs left: files in `folders` that match and belong to no part."""
        ours = re.compile(f"{pattern}|{_HALF_WRITTEN}").fullmatch
        kept = {file.url for part in self.parts for file in part.files.values()}
        kept |= {storage.join(part.uri, MANIFEST) for part in self.parts}
        for folder in folders or [""]:
            records = [u for u in self.files(PARTS, "shards", folder) if u.endswith(MANIFEST)]
            shards = [u for u in self.files(folder) if ours(posixpath.basename(u))]
            for url in [*records, *shards]:
                if url not in kept:
                    stale = posixpath.dirname(storage.relative(url, self.dest))
                    self._withdraw("" if url in records else stale)
                    storage.remove(url)

    def files(self, *path: str) -> list[str]:
        """The URLs of every file below a folder of the destination."""
        fs, root = storage.filesystem(url := storage.join(self.dest, *path))
        return [storage.join(url, name[len(root) :].lstrip("/")) for name in fs.find(root)]

    def commit(self, recipe: str, settings: dict[str, Any], rejects: File) -> Outcome:
        files = {name: file for part in self.parts for name, file in part.files.items()}
        metrics = {"kept": 0, "rejected": 0} | dict(self._counts)
        metrics |= {"read": metrics["kept"] + metrics["rejected"], "shards": len(self.parts)}
        inputs = {"rows": digest([part.key for part in self.parts])}
        manifest = Manifest(
            self.dest,
            self._kind,
            digest([recipe, inputs]),
            inputs,
            settings,
            files | {REJECTS: rejects},
            dict(metrics),
        )
        return Outcome(manifest.commit(), self._num_computed, self._notes)

    def _parts(
        self,
        rows: Iterable[MdsSample | Reject],
        recipe: str,
        shard_size: int,
        reject: Callable[[Reject], None],
    ) -> Iterator[Part]:
        numbers: collections.Counter[str] = collections.Counter()
        for batch in _batches(rows, shard_size, reject):
            folder = batch[0].folder
            number = numbers[folder]
            numbers[folder] += 1
            uri = storage.join(self.dest, PARTS, "shards", folder, f"{number:05}.shard")
            manifest = Manifest(uri, f"{self._kind} shard", digest([recipe, _rows_digest(batch)]))
            yield Part(self.dest, folder, number, batch, manifest)

    def _withdraw(self, folder: str) -> None:
        """Before anything changes in a folder, stop it from passing for a finished output."""
        if not self._withdrawn:
            storage.write_json(self._owner, {"kind": self._kind})
            storage.remove(storage.join(self.dest, MANIFEST))
        for each in {"", folder} - self._withdrawn:
            self._withdrawn.add(each)
            for name in self._indexes:
                storage.remove(storage.join(self.dest, each, name))

    def _check_rejects(self, max_rate: float) -> None:
        kept = self._counts["kept"]
        rejected = self._counts["rejected"]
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


def _batches(
    rows: Iterable[MdsSample | Reject], size: int, reject: Callable[[Reject], None]
) -> Iterator[list[MdsSample]]:
    """Rows of one folder and one schema, `size` at most."""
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


def _finished(wanted: Manifest) -> Manifest | None:
    """The shard's manifest, if it has the wanted key and its files are all there in full."""
    try:
        found = Manifest.find(wanted.uri)
    except DamagedError:
        return None
    is_whole = found and found.key == wanted.key and not lost_files(found.files.values())
    return found if is_whole else None
