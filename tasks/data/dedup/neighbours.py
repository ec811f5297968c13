"""Finding the descriptors that lie close together, in a few microseconds for each.

Space is halved as in a k-d tree, and each small cell is searched with one matrix product. Adding an
image to a graph index, such as curation's, takes longer than decoding a small photograph.
"""

from collections.abc import Iterator

import numpy as np

_RADIUS = 10.0  # Levels of 255, as a root mean square.
_MARGIN = 4.0  # No single coordinate of a copy's descriptor is expected to move further.
_CELL_PAIRS = 2**17  # A cell with no more pairs than this is searched whole.
# A crowd is more references than this, of which halving would keep most on both sides.
_MAX_CROWD = 4096
_MAX_SHARE_KEPT = 0.85
_SHARED = 16
_ROWS_SAMPLED = 256


def nearest_pairs(
    queries: np.ndarray, references: np.ndarray, count: int, *, only_earlier: bool = False
) -> np.ndarray:
    """Pair each query with up to `count` references that are close enough to be its copies.

    Returns their places, [pairs, 2], by query and then nearest first. `only_earlier` is for
    searching a set among itself: a query is paired only with references at lower places.
    """
    found = [np.empty((0, 2), np.int64)]
    for rows, columns in _cells(queries, references):
        centre = queries[rows[0]]  # Small numbers keep float32 exact enough.
        ours = queries[rows] - centre
        theirs = references[columns] - centre
        # These are squared distances, less the term that is the same all along a row.
        distances = ours @ (-2 * theirs.T)
        distances += (theirs**2).sum(axis=1)
        is_close = distances <= (_RADIUS**2 - (ours**2).sum(axis=1))[:, None]
        if only_earlier:
            is_close &= columns < rows[:, None]
        matched = np.flatnonzero(is_close.any(axis=1))
        distances = np.where(is_close[matched], distances[matched], np.inf)
        for _ in range(count):
            best = distances.argmin(axis=1)
            places = np.arange(len(matched))
            is_left = np.isfinite(distances[places, best])
            if not is_left.any():
                break
            found.append(np.stack([rows[matched[is_left]], columns[best[is_left]]], axis=1))
            distances[places, best] = np.inf
    pairs = np.concatenate(found)
    return pairs[np.argsort(pairs[:, 0], kind="stable")]


def _cells(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Deal the queries into small cells, each with the references that lie in or near it."""
    waiting = [(np.arange(len(queries)), np.arange(len(references)))]
    while waiting:
        rows, columns = waiting.pop()
        num_pairs = len(rows) * len(columns)
        if num_pairs == 0:
            continue
        if num_pairs <= _CELL_PAIRS or len(rows) == 1:
            yield rows, columns
            continue
        # Halve the queries along the axis on which they vary most.
        axis = queries[rows[:: 1 + len(rows) // _ROWS_SAMPLED]].var(axis=0).argmax()
        half = len(rows) // 2
        rows = rows[np.argpartition(queries[rows, axis], half)]
        offsets = references[columns, axis] - queries[rows[half], axis]
        below = columns[offsets <= _MARGIN]
        above = columns[offsets >= -_MARGIN]
        is_crowded = min(len(below), len(above)) > _MAX_SHARE_KEPT * len(columns)
        if is_crowded and len(columns) > _MAX_CROWD:
            # Thousands of images look alike, and comparing every pair would take hours. The
            # margin is given up, and the first few references stand for the crowd on both sides.
            shared = np.union1d(columns[:_SHARED], columns[offsets == 0][:_SHARED])
            below = np.union1d(shared, columns[offsets < 0])
            above = np.union1d(shared, columns[offsets > 0])
        waiting += [(rows[:half], below), (rows[half:], above)]
