"""How many images a source has, where its listing alone tells."""

import tempfile

from infra import storage
from tasks.data.config import DataConfig
from tasks.data.ingest.reading import entries_of, open_reading


def count_images(config: DataConfig) -> int | None:
    """Before rejects and the held-out split. No image is opened, and no network used.

    None for a source that is not on this machine, or whose images lie inside tars or tables.
    """
    entries = [entry for source in entries_of(config) for entry in source]
    if any(entry.startswith("pipe:") or not storage.is_local(entry) for entry in entries):
        return None
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_reading(config, storage.join(scratch, "shards"), allow_pipe=False) as reading,
    ):
        reading.scan()
        if reading.ledger.containers:
            return None
        query = "SELECT count(DISTINCT url) FROM rows WHERE NOT held_out AND reason IS NULL"
        return reading.ledger.one(query) or None
