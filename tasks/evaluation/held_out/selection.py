"""Choosing the images on which models are compared: those of which none has seen a copy."""

import contextlib
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.storage.manifest import DamagedError, digest
from tasks.data.dedup.thumbnails import Thumbnails
from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.copies import (
    have_copies,
    one_of_each_unseen,
    thumbnails_at,
    training_images,
)
from tasks.evaluation.held_out.matching import IndexEntry, among, counterparts, entries
from tasks.evaluation.held_out.training_history import TrainingHistory, training_indexes
from tasks.training.data.shuffle import spread

MAX_COMPARED = 4096
"""The most held-out images on which promotion compares two models."""

Counterparts = Mapping[str, Sequence[IndexEntry]]


@dataclass(frozen=True)
class ChosenImages:
    """Some images of one split, to measure models on."""

    shards: ShardSet
    entries: list[IndexEntry]
    """In the order that evaluation uses too. Each image therefore gets the same wrong caption in
    both, and a model's card and its comparison report the same caption gain."""
    num_left_out: int = 0

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def samples(self) -> list[list[int]]:
        return [[each.shard, each.row] for each in self.entries]

    @property
    def split(self) -> str:
        return self.entries[0].split

    @property
    def classes(self) -> dict[str, np.ndarray]:
        """The places of the images in each folder, and of those with each caption."""
        places = defaultdict(list)
        for place, each in enumerate(self.entries):
            places[f'"{each.captions[0]}"'].append(place)
            places[f"the folder {posixpath.dirname(each.origin) or '.'}"].append(place)
        # A folder that is one class goes by its own name.
        names = {tuple(own): name for name, own in sorted(places.items()) if len(own) < len(self)}
        return {name: np.array(own) for own, name in names.items()}

    @property
    def captions(self) -> list[str]:
        return [each.captions[0] for each in self.entries]

    @property
    def digest(self) -> str:
        images = [each.image for each in self.entries]
        return digest([self.shards.pixels_digest, images, self.captions])


def unseen_images(
    shards: ShardSet, histories: Sequence[TrainingHistory], count: int = MAX_COMPARED
) -> ChosenImages:
    """Take `count` held-out images, and keep one of each that no history has any copy of."""
    order = spread([shard.num_samples for shard in shards.shards("eval")], count).tolist()
    names = sorted({f"eval/{shard:05}.parquet" for shard, _ in order})
    by_place = {each.place: each for each in entries(shards.manifest, pc.scalar(True), names)}
    candidates = [by_place["eval", shard, row] for shard, row in order]

    # In a dataset of another size or fit, the same images may have other ids.
    datasets = [each.shards for each in histories if each.shards]
    others = {each.pixels_digest: each for each in datasets}
    others.pop(shards.pixels_digest, None)
    elsewhere = [(other, counterparts(candidates, shards, other)) for other in others.values()]
    own_id = {each.image: each.image for each in candidates}
    for _, found in elsewhere:
        own_id |= {each.image: image for image, same in found.items() for each in same}
    seen = {own_id[image] for image in _trained_on(own_id.keys(), histories)}
    is_seen = np.array([each.image in seen for each in candidates], bool)

    trained = training_images(datasets)
    trained += dict.fromkeys(images for each in histories for images in each.removed_images)
    thumbnails = thumbnails_at(shards, [each.place for each in candidates])
    forms = [thumbnails]
    owners = list(range(len(candidates)))
    for other, found in elsewhere:
        with contextlib.suppress(DamagedError):  # `have_copies` warns of an old tar that is lost.
            pairs = _other_forms(candidates, found, other.policy == shards.policy)
            forms.append(thumbnails_at(other, [same.place for _, same in pairs]))
            owners += [number for number, _ in pairs]
    is_seen[np.array(owners, np.int64)[have_copies(Thumbnails.join(forms), trained)]] = True
    unseen = [candidates[number] for number in one_of_each_unseen(thumbnails, is_seen)]
    return ChosenImages(shards, unseen, len(candidates) - len(unseen))


def _other_forms(
    candidates: Sequence[IndexEntry], found: Counterparts, has_same_policy: bool
) -> list[tuple[int, IndexEntry]]:
    """List the counterparts with other pixels, each with the number of its candidate.

    An image that was padded in one dataset and cropped in another is looked for in both forms.
    """
    return [
        (number, same)
        for number, candidate in enumerate(candidates)
        for same in found.get(candidate.image, [])
        if not (has_same_policy and same.image == candidate.image)
    ]


def _trained_on(images: Collection[str], histories: Sequence[TrainingHistory]) -> Iterator[str]:
    """Yield those of the ids that are themselves in any of the histories."""
    wanted = pa.array(list(images), pa.string())
    searched: set[str] = set()
    for history in histories:
        yield from wanted.filter(pc.is_in(wanted, history.removed_image_ids)).to_pylist()
        if tokens := history.tokens:
            unread = training_indexes(tokens).keys() - searched
            names = [name for name, file in tokens.files.items() if file.sha256 in unread]
            yield from (entry.image for entry in entries(tokens, among("image", images), names))
            searched |= unread
