"""Reading a dataset once, to report on it or to convert it. Nothing is kept afterwards."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from infra import storage
from infra.errors import UserError
from infra.images import load_image
from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_once_it_pays
from infra.sheets import SheetRow, contact_sheet
from tasks.data.config import DataConfig
from tasks.data.formats.common import Example
from tasks.data.ingest import rejects, samples
from tasks.data.ingest.dataset_counts import Summary
from tasks.data.ingest.decoding import NUM_PREVIEWS
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.reading import open_reading
from tasks.data.scratch import insert
from tasks.data.shards import SPLITS, ShardSet, read_index
from tasks.data.shards.pixels import Payload
from tasks.data.sources.base import Reject

if TYPE_CHECKING:
    from tasks.data.check.survey import Survey

_STORED = "SELECT id, captions, tar, offset, size FROM samples WHERE tar IS NOT NULL"


@dataclass(frozen=True)
class Inspection:
    _ledger: Ledger
    summary: Summary
    problem: str | None
    """Why the shard stage would refuse these data."""

    def rejects(self) -> Iterator[Reject]:
        return (Reject(*row) for row in rejects.all_rejects(self._ledger))

    def examples(self) -> Iterator[Example]:
        """In the source's order."""
        return self._examples(f"{_STORED} ORDER BY number")

    def survey(self, progress: Progress = no_progress) -> "Survey":
        from tasks.data.check.survey import (
            Survey,  # The loaders import this module, and need no index.
        )

        return Survey(self._ledger, progress)

    def keep_only(self, curated: ShardSet) -> None:
        """Leave the samples that curation kept, with the captions that it gave them."""
        db = self._ledger.db
        db.execute("CREATE TABLE curated (origin TEXT PRIMARY KEY, captions TEXT)")
        for shard in (shard for split in SPLITS for shard in curated.shards(split)):
            rows = read_index(shard.index).select(["origin", "captions"]).to_pylist()
            insert(db, "curated", ((row["origin"], json.dumps(row["captions"])) for row in rows))
        query = "SELECT origin FROM samples GROUP BY origin HAVING count(*) > 1"
        if repeated := db.execute(query).fetchone():
            raise UserError(f"Two different images are both called {repeated[0]}. Rename one.")
        db.execute("DELETE FROM samples WHERE origin NOT IN (SELECT origin FROM curated)")
        db.execute(
            "UPDATE samples SET captions = curated.captions FROM curated "
            "WHERE curated.origin = samples.origin"
        )

    def sheet(self) -> Image.Image | None:
        """Some images as a model would get them, under their first captions."""
        policy = self._ledger.config.policy
        rows: list[SheetRow] = [
            (
                "".join(each.captions[:1]),
                [load_image(each.image, policy), *[None] * (policy.size < 200)],
            )
            for each in self._examples(f"{_STORED} ORDER BY id LIMIT {NUM_PREVIEWS}")
        ]
        return contact_sheet(rows, columns=6) if rows else None

    def _examples(self, query: str) -> Iterator[Example]:
        for key, captions, tar, offset, size in self._ledger.db.execute(query):
            image = storage.read_bytes(self._ledger.tars[tar].file.url, offset, offset + size)
            yield Example(key, image, tuple(json.loads(captions)))


@contextlib.contextmanager
def inspect(
    config: DataConfig, payload: Payload, *, allow_pipe: bool, progress: Progress = no_progress
) -> Iterator[Inspection]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_reading(config, storage.join(scratch, "shards"), allow_pipe=allow_pipe) as reading,
    ):
        reading.scan(progress)
        reading.decode(payload, functools.partial(map_once_it_pays, stay_local=True), progress)
        ledger = reading.ledger
        tally, _ = samples.make_samples(ledger, samples.cutoff_for(ledger))
        summary = tally.summary(ledger, resized=payload != "original")
        yield Inspection(ledger, summary, rejects.too_many_rejects(ledger))
