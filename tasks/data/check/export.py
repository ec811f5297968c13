"""Converting a dataset to another format, for `tessera export`."""

import dataclasses
import itertools
import json
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

from infra import storage
from infra.errors import UserError
from infra.progress import Progress, no_progress
from infra.storage.manifest import Manifest
from tasks.data.check.inspection import inspect
from tasks.data.config import DataConfig
from tasks.data.formats import folder, gpt2, mds, tfrecord, webdataset
from tasks.data.formats.common import Example, publishing
from tasks.data.ingest.dataset_counts import Summary
from tasks.data.scratch import insert, rows_of
from tasks.data.shards import REPORT, SPLITS, ShardSet, read_index

WRITERS: dict[str, Callable[[Iterable[Example], str], list[str]]] = {
    "folder": folder.write,
    "webdataset": webdataset.write,
    "tfrecord": tfrecord.write,
    "mds": mds.write,
}
# It holds JSON lines, but a reader of the folder would take a .jsonl file for a manifest.
REJECTS = "rejects.log"


def export_dataset(
    config: DataConfig,
    dest: str,
    format: str,
    *,
    resize: bool,
    allow_pipe: bool = False,
    progress: Progress = no_progress,
    curate: Callable[[], Manifest] | None = None,
) -> Summary:
    """Write a dataset into the empty folder `dest`, in one of the formats of `WRITERS`.

    With `resize` the images are PNGs as a model would see them. Otherwise the files are copied.
    `curate` is called once the destination is known to be usable, and chooses the samples.
    """
    dest = storage.absolute(dest)
    if config.eval_source is not None:
        raise UserError("An export has one source. Export data.eval_source to a folder of its own.")
    if storage.list_names(dest) or (storage.is_local(dest) and Path(dest).is_file()):
        raise UserError(
            f"{dest} is not empty, and old shards would mix with new. Give a new folder."
        )
    if format == "tfrecord":
        gpt2.encode("")  # Fails now, if the tokenizer cannot be had.
    curated = curate() if curate else None

    # With no record of what was exported before, only the hash keeps an image on its side.
    config = dataclasses.replace(config, eval_images=None)
    with inspect(
        config, "png" if resize else "original", allow_pipe=allow_pipe, progress=progress
    ) as found:
        if found.problem:
            raise UserError(found.problem)
        counts = found.summary.counts
        if curated:
            _keep_curated(found.ledger.db, ShardSet(curated))
            counts = counts | {name: int(value) for name, value in curated.metrics.items()}
            if not counts["kept"]:
                raise UserError("Curation drops every image. `tessera curate` says why.")

        num_written = itertools.count()

        def examples(held_out: bool | None) -> Iterable[Example]:
            for example in found.examples(held_out):
                progress(next(num_written), counts["num_train"] + counts["num_eval"], "writing")
                yield example

        try:
            if found.has_given_split:  # In one folder, its test images would be trained on.
                WRITERS[format](examples(False), storage.join(dest, "train"))
                WRITERS[format](examples(True), storage.join(dest, "test"))
            else:
                WRITERS[format](examples(None), dest)
        except (PermissionError, NotADirectoryError) as error:
            raise UserError(f"Cannot write to {dest}: {error}.") from None
        if counts["rejected"]:
            with publishing(storage.join(dest, REJECTS)) as file:
                for reject in found.rejects():
                    file.write(json.dumps(dataclasses.asdict(reject)).encode() + b"\n")
        if curated:  # It says what was dropped, and that captions are model-labelled.
            storage.write_bytes(storage.join(dest, "curation.html"), curated.files[REPORT].read())
        return Summary(counts, found.summary.details)


def _keep_curated(db: sqlite3.Connection, curated: ShardSet) -> None:
    """Leave in a ledger the samples that curation kept, with the captions that it gave them."""
    query = "SELECT origin FROM samples GROUP BY origin HAVING count(*) > 1"
    if repeated := db.execute(query).fetchone():
        raise UserError(f"Two different images are both called {repeated[0]}. Rename one.")
    db.execute("CREATE TABLE curated (origin TEXT PRIMARY KEY, captions TEXT)")
    for shard in curated.shards(*SPLITS):
        rows = rows_of(read_index(shard.index).select(["origin", "captions"]))
        insert(db, "curated", ((origin, json.dumps(captions)) for origin, captions in rows))
    db.execute("DELETE FROM samples WHERE origin NOT IN (SELECT origin FROM curated)")
    db.execute(
        "UPDATE samples SET captions = curated.captions FROM curated "
        "WHERE curated.origin = samples.origin"
    )
