"""Choosing the images on which models are compared: those of which none has seen a copy."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow.compute as pc

from infra.errors import UserError
from tasks.artifacts.kinds import source
from tasks.artifacts.lineage import ancestry
from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.copies import training_images
from tasks.evaluation.held_out.matching import IndexEntry, counterparts, entries, without_copies
from tasks.training.data.shuffle import spread


@dataclass(frozen=True)
class FairImages:
    shards: ShardSet
    entries: list[IndexEntry]
    notes: list[str]


def fair_images(shards: ShardSet, models: Mapping[str, str], count: int) -> FairImages:
    """`models` has the URI of each by its label."""
    sizes = [shard.num_samples for shard in shards.shards("eval")]
    places = set(map(tuple, spread(sizes, count).tolist()))
    names = sorted({f"eval/{shard:05}.parquet" for shard, _ in places})
    held_out = entries(shards.manifest, pc.scalar(True), names)
    candidates = [each for each in held_out if (each.shard, each.row) in places]
    notes = []
    trained_on = dict[str, ShardSet]()
    for label, uri in models.items():
        line = [each.tokens and source(each.tokens, "shards") for each in ancestry(uri)]
        trained_on |= {each.inputs["pixels"]: ShardSet(each) for each in line if each}
        if None in line:
            notes.append(f"Not all that {label} was trained on is known. It may have seen these.")
    elsewhere = [(other, counterparts(candidates, shards, other)) for other in trained_on.values()]
    seen = {
        image
        for _, found in elsewhere
        for image, same in found.items()
        if any(each.split == "train" for each in same)
    }
    trained = training_images(trained_on.values())
    unseen = without_copies(candidates, shards, seen, trained, elsewhere)
    if len(unseen) < 2:
        raise UserError(
            f"Only {len(unseen)} of the {len(candidates)} held-out images are new to every model. "
            "Add --data SOURCE, with images that none of them was trained on."
        )
    if num_seen := len(candidates) - len(unseen):
        notes.append(
            f"{num_seen:,} more images are left out, since a model was trained on them or on "
            "copies of them, or since they are copies of one another."
        )
    # They come in the source's order, in which neighbours often share a caption.
    unseen.sort(key=lambda each: each.image)
    return FairImages(shards, unseen, notes)
