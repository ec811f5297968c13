"""Finding copies: of some images among stored ones, and within one set of images."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from infra.runtime.mapping import map_once_it_pays
from infra.storage import fetch
from tasks.data.dedup.crops import CropSearch
from tasks.data.dedup.neighbours import nearest_pairs
from tasks.data.dedup.stored import (
    StoredImages,
    find_descriptors,
    make_descriptors,
    read_thumbnails,
)
from tasks.data.dedup.thumbnails import Thumbnails, are_copies, describe

_STORED_NEIGHBOURS = 16
_OWN_NEIGHBOURS = 3
_DESCRIPTORS_AT_ONCE = 2**18
_GROUP_LENIENCY = 1.5  # Two copies differ from each other by more than from their original.


def copies_among(
    images: Thumbnails, stored: Iterable[StoredImages], *, with_crops: bool = False
) -> Iterator[tuple[int, StoredImages, int]]:
    """Yield the place of an image, a set that has a copy of it, and that copy's record."""
    if not len(images):
        return
    searches: list[_WholeSearch | CropSearch] = [_WholeSearch(images)]
    if with_crops:
        searches.append(CropSearch(images))
    for sets in _batches(stored):
        references = np.concatenate(list(_descriptors(sets)))
        starts = np.cumsum([0, *(len(each.records) for each in sets)])
        for search in searches:
            pairs = search.candidates(references)
            owners = np.searchsorted(starts, pairs[:, 1], side="right") - 1
            for owner in np.unique(owners).tolist():
                own = pairs[owners == owner] - [0, starts[owner]]
                for place, row in search.confirm(read_thumbnails(sets[owner]), own).tolist():
                    yield place, sets[owner], int(sets[owner].records[row])


class _WholeSearch:
    """The counterpart of `CropSearch` for copies that show the whole image."""

    def __init__(self, images: Thumbnails) -> None:
        self._images = images
        self._descriptors = describe(images)

    def candidates(self, references: np.ndarray) -> np.ndarray:
        return nearest_pairs(self._descriptors, references, _STORED_NEIGHBOURS)

    def confirm(self, others: Thumbnails, candidates: np.ndarray) -> np.ndarray:
        return candidates[are_copies(self._images, others, candidates)]


def first_copies(images: Thumbnails) -> np.ndarray:
    """Give each image the place of the first in its group of copies, which may be its own.

    Every image of a group looks like the first. Images that each look like the next, as the frames
    of a film do, therefore do not chain into one group.
    """
    descriptors = describe(images)
    firsts = np.arange(len(images))
    waiting = firsts.copy()
    while len(waiting) > 1:
        own = descriptors[waiting]
        pairs = waiting[nearest_pairs(own, own, _OWN_NEIGHBOURS, only_earlier=True)]
        pairs = pairs[are_copies(images, images, pairs)]

        # Each image points at its nearest earlier copy, and then at the end of that chain.
        copies, nearest = np.unique(pairs[:, 0], return_index=True)
        firsts[copies] = pairs[nearest, 1]
        while not np.array_equal(firsts, firsts[firsts]):
            firsts = firsts[firsts]

        # Those that have drifted too far from it are grouped again among themselves.
        indirect = copies[firsts[copies] != pairs[nearest, 1]]
        ends = np.stack([indirect, firsts[indirect]], axis=1)
        waiting = indirect[~are_copies(images, images, ends, _GROUP_LENIENCY)]
        firsts[waiting] = waiting
    return firsts


def _descriptors(sets: Sequence[StoredImages]) -> Iterator[np.ndarray]:
    """Yield those of each set, float32 [records, width]. Workers make any that are missing."""
    stored = list(fetch.concurrently(find_descriptors, [each.tar for each in sets]))
    missing = [each for each, found in zip(sets, stored, strict=True) if found is None]
    made = iter(list(map_once_it_pays(_descriptor_maker, missing)))
    for each, found in zip(sets, stored, strict=True):
        whole = next(made) if found is None else found
        yield whole[np.asarray(each.records, np.int64)].astype(np.float32)


def _descriptor_maker() -> Callable[[StoredImages], np.ndarray]:
    return make_descriptors


def _batches(stored: Iterable[StoredImages]) -> Iterator[list[StoredImages]]:
    batch: list[StoredImages] = []
    count = 0
    for each in stored:
        batch.append(each)
        count += len(each.records)
        if count >= _DESCRIPTORS_AT_ONCE:
            yield batch
            batch = []
            count = 0
    if batch:
        yield batch
