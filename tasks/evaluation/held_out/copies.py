"""Leaving out of a comparison the held-out images of which a model has seen a copy."""

import itertools
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from infra.storage.manifest import DamagedError
from tasks.data.dedup.search import copies_among, first_copies
from tasks.data.dedup.stored import StoredImages, read_thumbnails
from tasks.data.dedup.thumbnails import Thumbnails
from tasks.data.shards import ShardSet, read_index, record_numbers
from tasks.reporting import say

Place = tuple[str, int, int]
"""An image's split, its shard, and its row in that shard's index."""


def training_images(datasets: Iterable[ShardSet]) -> list[StoredImages]:
    """Find the images that any of the datasets trains on, with one entry for each tar."""
    found: dict[str, StoredImages] = {}
    searched: set[tuple[str, str]] = set()
    for dataset in datasets:
        for shard in dataset.shards("train"):
            tar = shard.tar.sha256
            if (tar, shard.index.sha256) in searched:  # Retraining keeps most indexes.
                continue
            searched.add((tar, shard.index.sha256))
            records = np.unique(record_numbers(read_index(shard.index)))
            if tar in found:
                records = np.union1d(records, found[tar].records)
            found[tar] = StoredImages(shard.tar, shard.policy, records)
    return list(found.values())


def thumbnails_at(dataset: ShardSet, places: Sequence[Place]) -> Thumbnails:
    order = sorted(range(len(places)), key=places.__getitem__)
    shards = {split: dataset.shards(split) for split in {split for split, _, _ in places}}
    parts = []
    for (split, number), own in itertools.groupby((places[n] for n in order), lambda p: p[:2]):
        shard = shards[split][number]
        records = record_numbers(read_index(shard.index))[[row for _, _, row in own]]
        parts.append(read_thumbnails(StoredImages(shard.tar, shard.policy, records)))
    return Thumbnails.join(parts)[np.argsort(order).astype(np.int64)]


def have_copies(images: Thumbnails, trained: Sequence[StoredImages]) -> np.ndarray:
    """Say of each image whether `trained` has a copy of it."""
    try:
        places = [place for place, _, _ in copies_among(images, trained, with_crops=True)]
    except DamagedError as error:
        # Sharding has mended the tars of the present data, so this one held images that are gone.
        rest = [each for each in trained if each.tar.url != error.url]
        if len(rest) == len(trained):
            raise
        say(f"{error.url} {error.problem}, so only exact copies of it are known.", logging.WARNING)
        return have_copies(images, rest)
    return np.isin(np.arange(len(images)), places)


def one_of_each_unseen(images: Thumbnails, is_seen: np.ndarray) -> np.ndarray:
    """Return the place of one image from each group of copies of which none `is_seen`.

    Copies are not independent samples. Counting each would make a difference seem surer than it is.
    """
    firsts = first_copies(images)
    return np.setdiff1d(firsts, firsts[is_seen])
