"""What curation's models compute for each image, stored in small parts by shard and model.

A request is an image and a text, either of which may be absent. Only the requests that no stored
part answers are computed, so a killed run, added images and a changed threshold cost what is new.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from infra.progress import Progress
from infra.runtime.mapping import Mapper, has_cluster, map_here, map_shards
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, digest
from tasks.artifacts.outputs import discard_damaged
from tasks.artifacts.parts import OutputFolder, commit_part, complete_parts
from tasks.data.scratch import read_rows, write_rows
from tasks.jobs.encoder_workers import encoder_workers
from tasks.stages.curate.table import Table

NO_IMAGE = -1
"""The offset of a request that is a text alone."""
_FILE = "results.parquet"
_SCHEMA = pa.schema({"offset": pa.int64(), "text": pa.string(), "value": pa.binary()})
_PREFIX_LENGTH = 12  # A part's key begins as the digest of its model and its shard does.
_MAX_PART_SIZE = 512
_MIN_PARTS = 64  # Enough to keep many workers busy.
_WORTH_WORKERS = 1024  # Without a network, fewer images are done before workers have started.

Request = tuple[bytes | None, str]
"""A JPEG and a text."""
Compute = Callable[[Sequence[Request]], Sequence[bytes]]


@dataclass(frozen=True)
class CurationModel:
    """Something that computes a value for each request: a fingerprint, a caption or a vector."""

    name: str
    """The name of the table that gets its results."""
    identity: str
    """A digest of all that decides a result, beside the request."""
    load: Callable[[], Compute]
    min_part_size: int
    published: dict[str, str] = field(default_factory=dict)
    """The name and the revision of its network, if it has one."""
    network_config: Any = None


@dataclass(frozen=True)
class _Part:
    output: Manifest
    tar: File
    requests: list[tuple[int, int, str]]
    """Each has its image's offset and size in the tar, and a text."""


class Results:
    """Fills a table of the scratch database for each model, from stored parts where it can."""

    def __init__(self, table: Table, root: str) -> None:
        self._table = table
        self._folder = OutputFolder(root, "curation-part")
        self.used_parts: list[str] = []
        """Their URIs."""

    def fill(self, model: CurationModel, requests: str, progress: Progress) -> int:
        """Make the model's table, and return how many images it had to look at.

        `requests` is a query for (view_tar, view_offset, view_size, text).
        """
        table = self._table
        table.db.execute(
            f"CREATE TABLE {model.name} (view_tar INT, view_offset INT, view_size INT, text TEXT, "
            "value BLOB, PRIMARY KEY (view_tar, view_offset, text))"
        )
        table.db.execute(f"INSERT OR IGNORE INTO {model.name} SELECT *, NULL FROM ({requests})")
        tar_numbers = {
            digest([model.identity, tar.file.sha256]): number
            for number, tar in enumerate(table.view_tars)
        }
        stored = self._folder.begun([shard[:_PREFIX_LENGTH] for shard in tar_numbers])
        for part in discard_damaged(stored):
            if part.inputs["shard"] in tar_numbers:
                self._read_part(model, part, tar_numbers)

        count_missing = f"SELECT count(*) FROM {model.name} WHERE value IS NULL"
        total = table.one(count_missing)
        num_images = table.one(f"{count_missing} AND view_offset != {NO_IMAGE}")
        done = 0

        def read_new_part(part: Manifest) -> None:
            nonlocal done
            done += self._read_part(model, part, tar_numbers)
            progress(done, total, model.name)

        if total:
            progress(0, total, model.name)
            complete_parts(
                self._missing_parts(model, tar_numbers, total),
                functools.partial(_Worker, model.load),
                spread=_choose_workers(model, total),
                on_result=read_new_part,
            )
        return num_images

    def _missing_parts(
        self, model: CurationModel, tar_numbers: dict[str, int], total: int
    ) -> Iterator[_Part]:
        size = max(model.min_part_size, min(_MAX_PART_SIZE, total // _MIN_PARTS))
        for shard, tar in tar_numbers.items():
            missing = self._table.db.execute(
                f"SELECT view_offset, view_size, text FROM {model.name} "
                "WHERE view_tar = ? AND value IS NULL ORDER BY 1, 3",
                [tar],
            ).fetchall()
            for start in range(0, len(missing), size):
                requests = missing[start : start + size]
                key = digest([shard, requests])
                output = self._folder.describe(key, {"shard": shard}, shard[:_PREFIX_LENGTH])
                yield _Part(output, self._table.view_tars[tar].file, requests)

    def _read_part(self, model: CurationModel, part: Manifest, tar_numbers: dict[str, int]) -> int:
        """Copy a part's results into the table, and return how many requests they answered."""
        tar = tar_numbers[part.inputs["shard"]]
        count = self._table.db.executemany(
            f"UPDATE {model.name} SET value = ?3 "
            f"WHERE view_tar = {tar} AND view_offset = ?1 AND text = ?2 AND value IS NULL",
            read_rows(local_path(part.files[_FILE], verify=True)),
        ).rowcount
        if count > 0:
            self.used_parts.append(part.uri)
        return count


def _choose_workers(model: CurationModel, num_requests: int) -> Mapper:
    if model.network_config is not None:
        return encoder_workers([model.network_config])
    return map_shards if num_requests >= _WORTH_WORKERS or has_cluster() else map_here


class _Worker:
    def __init__(self, load: Callable[[], Compute]) -> None:
        self._compute = load()

    def __call__(self, part: _Part) -> Manifest:
        requests: list[Request] = []
        with local_path(part.tar, verify=True).open("rb") as tar:
            for offset, size, text in part.requests:
                jpeg = None
                if offset != NO_IMAGE:
                    tar.seek(offset)
                    jpeg = tar.read(size)
                requests.append((jpeg, text))
        results = zip(part.requests, self._compute(requests), strict=True)
        rows = ((offset, text, value) for (offset, _, text), value in results)
        with tempfile.TemporaryDirectory() as temp:
            return commit_part(part.output, {_FILE: write_rows(Path(temp, _FILE), _SCHEMA, rows)})
