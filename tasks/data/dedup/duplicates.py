"""Curation's search for images that are resized, recompressed or slightly cropped copies.

An index of small descriptors proposes a few neighbours for each image. A pair counts only if its
thumbnails, once aligned, agree everywhere. Another photograph of the same scene does not.
"""

import hashlib
import itertools
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import cv2
import numpy as np
from usearch.index import Index

from infra.progress import Progress, no_progress
from infra.runtime.mapping import map_once_it_pays
from tasks.data.dedup import chain_ends, fingerprints
from tasks.data.dedup.fingerprints import NUM_WINDOWS, SIDE, WIDTH, WINDOWS
from tasks.data.scratch import insert

VERSION = 2
_BATCH = 4096
_IMAGES_PER_TASK = 256
_NEIGHBOURS = 4
_MIN_COSINE = 0.9  # Descriptors that are less alike are not compared.
# What an alignment must reach, and how much it may distort.
_MIN_CORRELATION = 0.9
_MIN_OVERLAP = 0.6
_MAX_SHEAR = 0.02
# Levels of 255 by which aligned thumbnails may differ: as a root mean square, and at any one place.
_MAX_RMS = 4.0
_MAX_PEAK = 38.0
_MAX_RMS_OF_CONTRAST = 0.12
_EDGE_ALLOWANCE = 0.12
# Among planted copies of photographs and of emoji, the ratio was under 6 in 99 cases of 100.
_MAX_PEAK_TO_NOISE = 8.0
_PART_BLUR = 1.5

Fingerprinted = tuple[bytes, int]
"""An image's fingerprint, and its shorter side in pixels."""
_Question = tuple[Fingerprinted, dict[int, Fingerprinted]]
"""An image, and in order those that it may be a copy of, each under the hash of the pair."""


class Verdicts(Protocol):
    """Says of the pairs that have been compared whether they are copies. A dictionary can."""

    def get(self, pair: int, /) -> bool | None: ...

    def update(self, verdicts: Mapping[int, bool], /) -> None: ...


def find_copies(
    db: sqlite3.Connection,
    images: Iterable[tuple[int, bytes, int]],
    progress: Progress = no_progress,
    verdicts: Verdicts | None = None,
) -> Iterator[tuple[int, int]]:
    """Yield the number of each copy, with that of its original.

    `images` are (number, fingerprint, shorter side). Of those that are alike, the first is the
    original. They are held in a table of `db`, so that memory has only their descriptors.
    A pair that has one of the `verdicts` is not compared again, and the others are added to those.
    """
    db.execute("CREATE TABLE compared (number INT, fingerprint BLOB, side INT)")
    insert(db, "compared", images)

    def read(place: int) -> Fingerprinted:
        query = "SELECT fingerprint, side FROM compared WHERE rowid = ?"
        return db.execute(query, [place + 1]).fetchone()

    rows = db.execute("SELECT number, fingerprint, side FROM compared ORDER BY rowid")
    table = np.fromiter(
        ((n, _hash(each), side, not fingerprints.is_blank(each)) for n, each, side in rows),
        [("number", np.int64), ("hash", np.int64), ("side", np.int64), ("has_content", bool)],
    )
    identities = np.stack([table["hash"], table["side"]], axis=1)
    judge = _Judge(identities, read, {} if verdicts is None else verdicts)
    # `originals` has the place of each image's original. Equal fingerprints need no search.
    _, first, same = np.unique(table["hash"], return_index=True, return_inverse=True)
    originals = first[same]
    places = np.arange(len(table))
    searched = places[(originals == places) & table["has_content"]]
    while len(searched) > 1:
        pairs = _candidates(searched, read, progress)
        judge.compare_ahead(_suspects(pairs, originals), progress)
        searched = _search(pairs, originals, judge)
    db.execute("DROP TABLE compared")
    is_copied = originals != places
    copy_numbers = table["number"][is_copied]
    original_numbers = table["number"][chain_ends(originals)[is_copied]]
    return zip(copy_numbers.tolist(), original_numbers.tolist(), strict=True)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


class _Judge:
    """Compares images by their places, unless there is a verdict on them."""

    def __init__(
        self, identities: np.ndarray, read: Callable[[int], Fingerprinted], verdicts: Verdicts
    ) -> None:
        """`identities` has the hash of each image's fingerprint and its side, [images, 2]."""
        self._identities = identities
        self._read = read
        self._verdicts = verdicts

    def is_copy(self, later: int, other: int) -> bool:
        pair = self._pair(later, other)
        verdict = self._verdicts.get(pair)
        if verdict is None:
            verdict = is_copy(self._read(later), self._read(other))
            self._verdicts.update({pair: verdict})
        return verdict

    def compare_ahead(self, suspects: Iterable[tuple[int, list[int]]], progress: Progress) -> None:
        """Have workers give the verdicts that a search is likely to ask for.

        The search itself goes in order, since what it finds changes the later questions.
        """

        def questions() -> Iterator[_Question]:
            for later, others in suspects:
                if later % _IMAGES_PER_TASK == 0:
                    progress(later, len(self._identities), "comparing")
                undecided = {}
                for other in others:
                    pair = self._pair(later, other)
                    verdict = self._verdicts.get(pair)
                    if verdict:
                        break
                    if verdict is None:
                        undecided[pair] = self._read(other)
                if undecided:
                    yield self._read(later), undecided

        waiting = questions()
        tasks = iter(lambda: list(itertools.islice(waiting, _IMAGES_PER_TASK)), [])
        for verdicts in map_once_it_pays(lambda: _answer, tasks):
            self._verdicts.update(verdicts)

    def _pair(self, later: int, other: int) -> int:
        return _hash(self._identities[later].tobytes() + self._identities[other].tobytes())


def _answer(questions: list[_Question]) -> dict[int, bool]:
    """Compare each image with its suspects, until it is a copy of one."""
    verdicts = {}
    for image, others in questions:
        for pair, other in others.items():
            verdicts[pair] = is_copy(image, other)
            if verdicts[pair]:
                break
    return verdicts


def _suspects(pairs: np.ndarray, originals: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    """Yield each later place, with what are by then the originals of its earlier neighbours."""
    for later, group in itertools.groupby(pairs, lambda pair: pair[0]):
        yield int(later), list(dict.fromkeys(int(originals[earlier]) for _, earlier in group))


def _search(pairs: np.ndarray, originals: np.ndarray, judge: _Judge) -> np.ndarray:
    """Note the copies among `pairs` in `originals`, and return the places to search again.

    Those are the originals whose few neighbours included copies, which may have hidden others.
    """
    for later, others in _suspects(pairs, originals):
        for other in others:
            if judge.is_copy(later, other):
                originals[later] = other
                break
    crowded = pairs[(originals[pairs] != pairs).any(axis=1)]
    return np.unique(originals[crowded])


def _candidates(
    places: np.ndarray, read: Callable[[int], Fingerprinted], progress: Progress
) -> np.ndarray:
    """Pair each image with its neighbours, as a later and an earlier place, [pairs, 2].

    They are in the order of the later place, and then nearest first.
    """

    def batches(note: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(places), _BATCH):
            progress(start, len(places), note)
            some = places[start : start + _BATCH]
            yield some, np.stack([fingerprints.descriptors(read(n)[0]) for n in some.tolist()])

    index = Index(ndim=WIDTH, metric="ip", dtype="f16", expansion_add=48, expansion_search=16)
    for some, vectors in batches("indexing"):
        # More threads would build another graph each time.
        index.add(some, vectors[:, 0].copy(), threads=1)
    pairs = []
    distances = []
    for some, vectors in batches("searching"):
        found: Any = index.search(vectors.reshape(-1, WIDTH), _NEIGHBOURS + 1)
        # `others` and their distances, `apart`, are [images, windows * neighbours].
        others = found.keys.astype(np.int64).reshape(len(some), -1)
        is_filled = np.arange(_NEIGHBOURS + 1) < found.counts[:, None]
        apart = np.where(is_filled, found.distances, np.inf).reshape(len(some), -1)
        apart[others == some[:, None]] = np.inf
        # The windows of one image tend to find the same neighbours, so only the nearest
        # mention of each is kept.
        order = np.lexsort((apart, others))
        others = np.take_along_axis(others, order, 1)
        apart = np.take_along_axis(apart, order, 1)
        apart[:, 1:][others[:, 1:] == others[:, :-1]] = np.inf
        nearest = np.argsort(apart, axis=1, kind="stable")[:, :_NEIGHBOURS]
        rows, ranks = np.nonzero(np.take_along_axis(apart, nearest, 1) <= 1 - _MIN_COSINE)
        columns = nearest[rows, ranks]
        pairs.append(np.sort([some[rows], others[rows, columns]], axis=0)[::-1].T)
        distances.append(apart[rows, columns])
    every = np.concatenate(pairs)
    apart = np.concatenate(distances)
    return every[np.lexsort((apart, every[:, 0]))]


def is_copy(one: Fingerprinted, other: Fingerprinted) -> bool:
    """Align two images' thumbnails, and say whether they then agree everywhere."""
    # The window of either that is most like the whole of the other is the first guess at a crop.
    ours = fingerprints.descriptors(one[0]).astype(np.float32)
    theirs = fingerprints.descriptors(other[0]).astype(np.float32)
    best = int(np.argmax([*ours @ theirs[0], *theirs @ ours[0]]))
    whole = _pixels(one if best < NUM_WINDOWS else other)
    part = _pixels(other if best < NUM_WINDOWS else one)
    warp = _align(whole, part, WINDOWS[best % NUM_WINDOWS])
    if warp is None:
        return False

    # They are compared at the detail that the smaller file has.
    coarseness = max(1, SIDE / min(one[1], other[1]))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    size = (SIDE, SIDE)
    inside = cv2.warpAffine(np.ones(size, np.float32), warp, size, flags=flags) > 0.5
    if min(inside.mean(), inside.mean() * np.linalg.det(warp[:, :2])) < _MIN_OVERLAP:
        return False
    moved = cv2.warpAffine(whole, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    difference = (moved - part) * inside[..., None]
    errors = np.abs(cv2.GaussianBlur(difference, (0, 0), 0.8 * coarseness))
    # Resampling and compression change a strong edge, and leave flat colour as it is.
    edges = cv2.morphologyEx(part, cv2.MORPH_GRADIENT, np.ones((3, 3))).max(axis=2, keepdims=True)
    errors = np.maximum(errors - _EDGE_ALLOWANCE * edges, 0)[inside]
    contrast = np.sqrt(part[inside].var(axis=0).mean())
    limit = min(_MAX_RMS, _MAX_RMS_OF_CONTRAST * contrast)
    if np.sqrt(np.mean(errors**2)) > limit or errors.max() > _MAX_PEAK:
        return False

    # A part that differs pulls the alignment a little, which would pass for noise.
    unaligned = (whole - part) * inside[..., None]
    if np.abs(unaligned).mean() < np.abs(difference).mean():
        difference = unaligned
    return not _differs_in_a_part(difference, edges[..., 0] * inside, coarseness)


def _differs_in_a_part(difference: np.ndarray, edges: np.ndarray, coarseness: float) -> bool:
    """Say whether one place differs far more than the edges, as a face in another skin tone does.

    Compression and resampling disturb all the edges of an image, so those show what to allow for.
    """
    errors = np.abs(cv2.GaussianBlur(difference, (0, 0), _PART_BLUR * coarseness)).max(axis=2)
    is_edge = edges >= max(np.percentile(edges, 75), edges.max() / 5)
    noise = np.median(errors[is_edge]) + 1  # One level for rounding.
    return bool(errors.max() > _MAX_PEAK_TO_NOISE * noise)


def _pixels(image: Fingerprinted) -> np.ndarray:
    """Decode an image's thumbnail to float32 [SIDE, SIDE, 3], in OpenCV's order of colours."""
    jpeg = np.frombuffer(fingerprints.thumbnail(image[0]), np.uint8)
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.float32)


def _align(whole: np.ndarray, part: np.ndarray, window: tuple[float, ...]) -> np.ndarray | None:
    """Find the map from the pixels of `part` to those of `whole`, if it is a crop and a scaling."""
    left, top, right, bottom = window
    warp = np.array([[right - left, 0, left * SIDE], [0, bottom - top, top * SIDE]], np.float32)
    greys = [cv2.cvtColor(each, cv2.COLOR_BGR2GRAY) for each in (part, whole)]
    until = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 3e-4
    for step in (2, 1):  # Most pairs fail at half the size, which costs a quarter.
        template, source = (cv2.resize(each, None, None, 1 / step, 1 / step) for each in greys)
        warp[:, 2] /= step
        try:
            score, found = cv2.findTransformECC(template, source, warp, cv2.MOTION_AFFINE, until)
        except cv2.error:  # It diverged.
            return None
        if score < _MIN_CORRELATION:
            return None
        warp = np.asarray(found, np.float32)
        warp[:, 2] *= step
    return warp if max(abs(warp[0, 1]), abs(warp[1, 0])) <= _MAX_SHEAR else None
