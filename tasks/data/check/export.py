"""Converting a dataset to another format."""

import dataclasses
import json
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
from tasks.data.shards import REPORT, ShardSet
from tasks.data.shards.pixels import Payload

WRITERS: dict[str, Callable[[Iterable[Example], str], list[str]]] = {
    "folder": folder.write,
    "webdataset": webdataset.write,
    "tfrecord": tfrecord.write,
    "mds": mds.write,
}
# Not .jsonl, which a reader of the folder would take for a manifest.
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
    """With `resize` the images are PNGs under the policy. Otherwise the files are copied.

    `curate` is called once the destination is known to be usable, and chooses the samples.
    """
    dest = storage.absolute(dest)
    if config.eval_source is not None:
        raise UserError("An export has no splits. Export data.eval_source to a folder of its own.")
    if storage.list_names(dest) or (storage.is_local(dest) and Path(dest).is_file()):
        raise UserError(
            f"{dest} is not empty, and old shards would mix with new. Give a new folder."
        )
    if format == "tfrecord":
        gpt2.encode("")  # Fails now, if the tokenizer cannot be had.
    payload: Payload = "png" if resize else "original"
    curated = curate and curate()
    with inspect(config, payload, allow_pipe=allow_pipe, progress=progress) as found:
        if found.problem:
            raise UserError(found.problem)
        counts = found.summary.counts
        if curated:
            found.keep_only(ShardSet(curated))
            counts = counts | {name: int(value) for name, value in curated.metrics.items()}
            if not counts["kept"]:
                raise UserError("Curation drops every image. `tessera curate` says why.")

        def examples() -> Iterable[Example]:
            for done, example in enumerate(found.examples()):
                progress(done, counts["num_train"] + counts["num_eval"], "writing")
                yield example

        try:
            WRITERS[format](examples(), dest)
        except (PermissionError, NotADirectoryError) as error:
            raise UserError(f"Cannot write to {dest}: {error}.") from None
        if counts["rejected"]:
            with publishing(storage.join(dest, REJECTS)) as file:
                for reject in found.rejects():
                    file.write(json.dumps(dataclasses.asdict(reject)).encode() + b"\n")
        if curated:  # It says what was dropped, and that captions are model-labelled.
            storage.write_bytes(storage.join(dest, "curation.html"), curated.files[REPORT].read())
        return dataclasses.replace(found.summary, counts=counts)
