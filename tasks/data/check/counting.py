"""Counting a source's images from its listing alone, for the estimates of `tessera plan`."""

from infra import storage
from tasks.data.config import DataConfig
from tasks.data.ingest.reading import open_dataset, source_entries
from tasks.data.ingest.rows import HELD_OUT


def count_images(config: DataConfig) -> int | None:
    """Count the images, before rejects and the held-out split, without opening any.

    Return None for a source that is not on this machine, or whose images lie inside containers.
    """
    entries = [entry for source in source_entries(config) for entry in source]
    if any(entry.startswith("pipe:") or not storage.is_local(entry) for entry in entries):
        return None
    with open_dataset(config, None, allow_pipe=False) as reader:
        reader.scan()
        if reader.ledger.containers:
            return None
        usable = "NOT held_out AND grp IS NOT ? AND reason IS NULL"
        query = f"SELECT count(DISTINCT url) FROM rows WHERE {usable}"
        return reader.ledger.scalar(query, HELD_OUT) or None
