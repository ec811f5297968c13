"""Finding copies by their thumbnails: within one set of images, and among stored images.

Descriptors propose a few neighbours for each image, and `are_copies` judges each such pair.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from infra.runtime.mapping import map_once_it_pays
from infra.storage import fetch
from tasks.data.dedup import chain_ends
from tasks.data.dedup.neighbours import nearest_pairs
from tasks.data.dedup.stored import (
    StoredImages,
    find_descriptors,
    make_descriptors,
    read_thumbnails,
)
from tasks.data.dedup.thumbnails import ORIGINAL, SIDE, Thumbnails, are_copies, describe

_DESCRIPTORS_AT_ONCE = 2**18
_OWN_NEIGHBOURS = 3
_STORED_NEIGHBOURS = 16
_CROP_NEIGHBOURS = 2
_GROUP_LENIENCY = 1.5  # Two copies differ from each other by more than from their original.
_CROP_LENIENCY = 1.6  # Cropping a thumbnail gives only roughly the thumbnail of the crop.

# How much is cut from the start and the end of an axis, in a thumbnail's pixels. The test for
# copies allows for a shift that bridges these steps.
_Cuts = tuple[float, float]
_CUTS = [(0.2, 0.2), (0.2, 1.0), (1.0, 0.2), (1.0, 1.0)]
# The cuts down and across, and whether the image that is searched for is itself the cropped one.
_CROP_VARIANTS = list(itertools.product(_CUTS, _CUTS, (False, True)))
_FLAT = 1  # Levels of 255 by which neighbouring pixels of a plain ground may differ.
_MAX_FLAT_SHARE = 0.2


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
        firsts = chain_ends(firsts)

        # Those that have drifted too far from it are grouped again among themselves.
        indirect = copies[firsts[copies] != pairs[nearest, 1]]
        ends = np.stack([indirect, firsts[indirect]], axis=1)
        waiting = indirect[~are_copies(images, images, ends, _GROUP_LENIENCY)]
        firsts[waiting] = waiting
    return firsts


def copies_among(
    images: Thumbnails, stored: Iterable[StoredImages], *, with_crops: bool = False
) -> Iterator[tuple[int, StoredImages, int]]:
    """Yield the place of an image, a stored set that has a copy of it, and that copy's record."""
    if not len(images):
        return
    searches: list[_WholeSearch | _CropSearch] = [_WholeSearch(images)]
    if with_crops:
        searches.append(_CropSearch(images))
    for sets in _batches(stored):
        references = np.concatenate(list(_descriptors(sets)))
        starts = np.cumsum([0, *(len(each.records) for each in sets)])
        for search in searches:
            pairs = nearest_pairs(search.descriptors, references, search.num_neighbours)
            # Thumbnails are read only for the sets that have a candidate.
            owners = np.searchsorted(starts, pairs[:, 1], side="right") - 1
            for owner in np.unique(owners).tolist():
                candidates = pairs[owners == owner] - [0, starts[owner]]
                for place, row in search.confirm(read_thumbnails(sets[owner]), candidates).tolist():
                    yield place, sets[owner], int(sets[owner].records[row])


class _WholeSearch:
    """Looks for copies that show the whole image."""

    num_neighbours = _STORED_NEIGHBOURS

    def __init__(self, images: Thumbnails) -> None:
        self._images = images
        self.descriptors = describe(images)

    def confirm(self, others: Thumbnails, candidates: np.ndarray) -> np.ndarray:
        """Keep the true pairs, each an image's place and a place in `others`."""
        return candidates[are_copies(self._images, others, candidates)]


class _CropSearch:
    """Looks for copies of a photograph where either has lost up to about a twelfth on each side.

    Each image is searched for in 32 variants. That is too dear for a whole dataset, and cheap for
    the held-out images of a comparison.
    """

    num_neighbours = _CROP_NEIGHBOURS

    def __init__(self, images: Thumbnails) -> None:
        # Things on a plain ground would all match one another once they may be moved and scaled.
        steps = np.abs(np.diff(images.pixels.astype(np.int16), axis=1)).max(axis=3, initial=0)
        flat_share = (steps <= _FLAT).mean(axis=(1, 2))
        self._places = np.flatnonzero(flat_share < _MAX_FLAT_SHARE)
        self._images = images[self._places]
        self.descriptors = np.concatenate(  # [variants * images, width]
            [describe(_cropped(self._images, *variant)) for variant in _CROP_VARIANTS]
        )

    def confirm(self, others: Thumbnails, candidates: np.ndarray) -> np.ndarray:
        """Turn pairs of a descriptor and a place in `others` into the true pairs of images."""
        variants, rows = np.divmod(candidates[:, 0], max(len(self._images), 1))
        matches = np.zeros(len(candidates), bool)
        for variant in np.unique(variants).tolist():
            chosen = variants == variant
            down, across, ours_is_cropped = _CROP_VARIANTS[variant]
            ours = self._images[rows[chosen]]
            theirs = others[candidates[chosen, 1]]
            whole = theirs if ours_is_cropped else ours
            part = ours if ours_is_cropped else theirs
            pairs = np.repeat(np.arange(len(whole))[:, None], 2, axis=1)
            matches[chosen] = are_copies(_cropped(whole, down, across), part, pairs, _CROP_LENIENCY)
        return np.stack([self._places[rows[matches]], candidates[matches, 1]], axis=1)


def _cropped(images: Thumbnails, down: _Cuts, across: _Cuts, undo: bool = False) -> Thumbnails:
    """Crop thumbnails. With `undo`, guess the whole of a crop instead, by repeating its border."""
    planes = images.pixels.reshape(-1, SIDE, SIDE * 3).astype(np.float32)
    rows = (_interpolation(*down, undo) @ planes).reshape(-1, SIDE * 3)
    pixels = rows @ np.kron(_interpolation(*across, undo).T, np.eye(3, dtype=np.float32))
    pixels = pixels.round().astype(np.uint8).reshape(images.pixels.shape)
    return Thumbnails(pixels, np.zeros(len(images), ORIGINAL))


@functools.cache
def _interpolation(start: float, end: float, undo: bool) -> np.ndarray:
    """Make the matrix, [SIDE, SIDE], that resamples one axis linearly."""
    scale = (SIDE - start - end) / SIDE
    centres = np.arange(SIDE) + 0.5
    places = (centres - start) / scale if undo else start + centres * scale
    places = places.clip(centres[0], centres[-1])
    return np.maximum(1 - np.abs(places[:, None] - centres), 0).astype(np.float32)


def _descriptors(sets: Sequence[StoredImages]) -> Iterator[np.ndarray]:
    """Yield each set's descriptors, float32 [records, width]. Workers make any that are missing."""
    stored = list(fetch.concurrently(find_descriptors, [each.tar for each in sets]))
    missing = [each for each, found in zip(sets, stored, strict=True) if found is None]
    made = list(map_once_it_pays(lambda: make_descriptors, missing))
    for each, found in zip(sets, stored, strict=True):
        of_whole_tar = made.pop(0) if found is None else found
        yield of_whole_tar[np.asarray(each.records, np.int64)].astype(np.float32)


def _batches(stored: Iterable[StoredImages]) -> Iterator[list[StoredImages]]:
    """Gather sets into batches whose descriptors fit in memory together."""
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
