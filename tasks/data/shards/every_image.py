"""A dataset with nothing held out, for a model that must learn from each of a few images."""

import posixpath
from dataclasses import replace

from infra import storage
from infra.storage.manifest import digest
from tasks.data.shards import SPLITS, ShardList, ShardSet


def is_split_by_user(shards: ShardSet) -> bool:
    """Tell whether the user chose the held-out images, which must then never be trained on."""
    details = shards.manifest.details
    return "has_own_split" in details or details["config"]["eval_source"] is not None


def with_every_image(dataset: ShardSet) -> ShardSet:
    """Store the same tars and indexes as one training split, beside the dataset itself."""
    own = dataset.manifest
    key = digest([own.key, "every image"])
    uri = storage.join(posixpath.dirname(own.uri), key)
    others = {name: file for name, file in own.files.items() if not name.startswith(SPLITS)}
    listed = ShardList(uri, others)
    for each in dataset.shards(*SPLITS):
        listed.add("train", each.tar, each.index, each.num_samples, each.num_records, each.bucket)
    digests = {name: digest([own.inputs[name], "every image"]) for name in ("pixels", "captions")}
    counts = {"num_train": own.metrics["num_train"] + own.metrics["num_eval"], "num_eval": 0}
    joined = replace(
        own,
        uri=uri,
        key=key,
        inputs=own.inputs | digests,
        files=listed.files,
        metrics=own.metrics | counts,
        details=own.details | {"shards": listed.shards},
    )
    return ShardSet(joined.commit())
