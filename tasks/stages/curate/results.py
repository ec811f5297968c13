"""What is computed for each image, and stored in small parts by shard and model.

A request is an image and a text, either of which may be absent. Only those that no stored part
answers are computed, so a killed run, added images and a changed threshold all cost what is new.
"""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from infra import storage
from infra.progress import Progress
from infra.runtime.mapping import has_cluster, map_here, map_shards
from infra.storage.cache import local_path
from infra.storage.manifest import File, Manifest, digest, store
from tasks.artifacts.kinds import KINDS
from tasks.artifacts.outputs import discard_damaged
from tasks.data.scratch import read_rows, write_rows
from tasks.jobs.encoder_workers import plan_workers
from tasks.stages.curate.table import Table

NO_IMAGE = -1
"""The offset of a request that is a text alone."""
_KIND = "curation-part"
_FILE = "results.parquet"
_SCHEMA = pa.schema({"offset": pa.int64(), "text": pa.string(), "value": pa.binary()})
_PREFIX = 12
_MOST_PER_PART = 512
_PARTS_AT_LEAST = 64
_WORTH_WORKERS = 1024  # Without a model, fewer images are done before workers have started.

Request = tuple[bytes | None, str]
"""A JPEG and a text."""
Answerer = Callable[[Sequence[Request]], Sequence[bytes]]


@dataclass(frozen=True)
class Tool:
    name: str
    """Of the table that gets its results."""
    identity: str
    """A digest of all that decides a result, beside the request."""
    make: Callable[[], Answerer]
    fewest_per_part: int
    model: dict[str, str] = field(default_factory=dict)
    """The name and the revision of its model, if it has one."""
    model_config: Any = None


@dataclass(frozen=True)
class _Order:
    output: Manifest
    tar: File
    requests: list[tuple[int, int, str]]
    """Each has an offset, a size and a text."""


class Results:
    def __init__(self, table: Table, root: str) -> None:
        self._table = table
        self._folder = storage.join(root, KINDS[_KIND].folder)
        self.parts: list[str] = []
        """The URIs of those that have been used."""
        self._stored = defaultdict(list)
        for name in sorted(storage.list_names(self._folder)):
            self._stored[name[:_PREFIX]].append(storage.join(self._folder, name))

    def fill(self, tool: Tool, requests: str, progress: Progress) -> int:
        """Make the tool's table, and return how many images it had to look at.

        `requests` is a query for (view_tar, view_offset, view_size, text).
        """
        db = self._table.db
        db.execute(
            f"CREATE TABLE {tool.name} (view_tar INT, view_offset INT, view_size INT, text TEXT, "
            "value BLOB, PRIMARY KEY (view_tar, view_offset, text))"
        )
        db.execute(f"INSERT OR IGNORE INTO {tool.name} SELECT *, NULL FROM ({requests})")
        tars = {
            digest([tool.identity, t.file.sha256]): n for n, t in enumerate(self._table.view_tars)
        }
        uris = [uri for key in tars for uri in self._stored[key[:_PREFIX]]]
        for part in discard_damaged(uris):
            if part.inputs["shard"] in tars:
                self._absorb(tool, part, tars[part.inputs["shard"]])
        missing = f"SELECT count(*) FROM {tool.name} WHERE value IS NULL"
        total = self._table.one(missing)
        done = 0
        num_images = self._table.one(f"{missing} AND view_offset != {NO_IMAGE}")
        if total:
            progress(0, total, tool.name)
            for part in _map(tool, self._orders(tool, tars, total), total):
                done += self._absorb(tool, part, tars[part.inputs["shard"]])
                progress(done, total, tool.name)
        return num_images

    def _orders(self, tool: Tool, tars: dict[str, int], total: int) -> Iterator[_Order]:
        size = max(tool.fewest_per_part, min(_MOST_PER_PART, total // _PARTS_AT_LEAST))
        for shard, tar in tars.items():
            missing = self._table.db.execute(
                f"SELECT view_offset, view_size, text FROM {tool.name} "
                "WHERE view_tar = ? AND value IS NULL ORDER BY 1, 3",
                [tar],
            ).fetchall()
            for start in range(0, len(missing), size):
                requests = missing[start : start + size]
                # It begins as its shard's digest does, so that a listing finds that one's parts.
                key = shard[:_PREFIX] + digest([shard, requests])[_PREFIX:]
                output = Manifest(storage.join(self._folder, key), _KIND, key, {"shard": shard})
                yield _Order(output, self._table.view_tars[tar].file, requests)

    def _absorb(self, tool: Tool, part: Manifest, tar: int) -> int:
        count = self._table.db.executemany(
            f"UPDATE {tool.name} SET value = ?3 "
            f"WHERE view_tar = {tar} AND view_offset = ?1 AND text = ?2 AND value IS NULL",
            read_rows(local_path(part.files[_FILE], verify=True)),
        ).rowcount
        self.parts += [part.uri] * (count > 0)
        return count


def _map(tool: Tool, orders: Iterator[_Order], total: int) -> Iterator[Manifest]:
    if tool.model_config is not None:
        workers, threads = plan_workers([tool.model_config], "float32")
        make = functools.partial(_Worker, tool.make, threads)
        return map_shards(make, orders, use_gpu=True, max_workers=workers)
    is_spread = total >= _WORTH_WORKERS or has_cluster()
    return (map_shards if is_spread else map_here)(functools.partial(_Worker, tool.make), orders)


class _Worker:
    def __init__(self, make: Callable[[], Answerer], threads: int | None = None) -> None:
        if threads:
            import torch

            torch.set_num_threads(threads)
        self._answer = make()

    def __call__(self, order: _Order) -> Manifest:
        requests: list[Request] = []
        with local_path(order.tar, verify=True).open("rb") as tar:
            for offset, size, text in order.requests:
                tar.seek(max(offset, 0))
                requests.append((None if offset == NO_IMAGE else tar.read(size), text))
        answers = zip(order.requests, self._answer(requests), strict=True)
        with tempfile.TemporaryDirectory() as temp:
            rows = ((offset, text, value) for (offset, _, text), value in answers)
            file = store(order.output.uri, _FILE, write_rows(Path(temp, _FILE), _SCHEMA, rows))
        return replace(order.output, files={_FILE: file}).commit()
