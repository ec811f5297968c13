"""Reading a dataset as the shard stage does, to report on it or convert it. Nothing is kept."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from infra import storage
from infra.images import load_image
from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_once_it_pays
from infra.sheets import SheetRow, contact_sheet
from tasks.data.config import DataConfig
from tasks.data.formats.common import Example
from tasks.data.ingest import samples, split
from tasks.data.ingest.dataset_counts import Summary, too_many_rejects
from tasks.data.ingest.decoding import Payload
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.reading import open_dataset
from tasks.data.ingest.rows import HELD_OUT
from tasks.data.ingest.worker import NUM_PREVIEWS
from tasks.data.sources.base import Reject

_STORED_SAMPLES = "SELECT id, captions, tar, offset, size FROM samples WHERE tar IS NOT NULL"
_WIDTH_OF_A_CAPTION = 200  # Pixels.


@dataclass(frozen=True)
class Inspection:
    """A dataset that has been read."""

    ledger: Ledger
    summary: Summary
    problem: str | None
    """Why the shard stage would refuse these data, if it would."""

    def rejects(self) -> Iterator[Reject]:
        return (Reject(*row) for row in self.ledger.rejects())

    def examples(self, held_out: bool | None = None) -> Iterator[Example]:
        """Yield the samples, or those of one side, with their images, in the source's order."""
        side = "" if held_out is None else f"AND held_out = {held_out}"
        return self._examples(f"{_STORED_SAMPLES} {side} ORDER BY number")

    @property
    def has_given_split(self) -> bool:
        """Whether the source came with a split of its own."""
        return bool(self.ledger.scalar("SELECT count(*) FROM rows WHERE grp = ?", HELD_OUT))

    def sheet(self) -> Image.Image | None:
        """Draw some images as a model would get them, each under its first caption."""
        policy = self.ledger.config.policy
        _, width, _ = policy.shape
        gap = [None] if width < _WIDTH_OF_A_CAPTION else []
        rows: list[SheetRow] = [
            ("".join(example.captions[:1]), [load_image(example.image, policy), *gap])
            for example in self._examples(f"{_STORED_SAMPLES} ORDER BY id LIMIT {NUM_PREVIEWS}")
        ]
        return contact_sheet(rows, columns=6) if rows else None

    def _examples(self, query: str) -> Iterator[Example]:
        for sample_id, captions, tar, offset, size in self.ledger.db.execute(query):
            image = storage.read_bytes(self.ledger.tars[tar].file.url, offset, offset + size)
            yield Example(sample_id, image, tuple(json.loads(captions)))


@contextlib.contextmanager
def inspect(
    config: DataConfig, payload: Payload, *, allow_pipe: bool, progress: Progress = no_progress
) -> Iterator[Inspection]:
    """Read a dataset into temporary tars, which last as long as the context."""
    with open_dataset(config, None, allow_pipe=allow_pipe) as reader:
        reader.scan(progress)
        # A cluster's machines could not reach the temporary folder.
        reader.decode(payload, functools.partial(map_once_it_pays, stay_local=True), progress)
        ledger = reader.ledger
        split.top_up(ledger)
        totals = samples.make_samples(ledger, split.cutoff_for(ledger))
        summary = totals.summary(ledger, resized=payload != "original")
        yield Inspection(ledger, summary, too_many_rejects(ledger))
