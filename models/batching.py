"""Making batches of things that may have several shapes. A batch has only one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")


def batches_by_shape(shapes: Iterable[Hashable], batch_size: int) -> Iterator[list[int]]:
    """Given the shape of each item, yield the places of the items in each batch."""
    groups = defaultdict(list)
    for place, shape in enumerate(shapes):
        groups[shape].append(place)
    for places in groups.values():
        for start in range(0, len(places), batch_size):
            yield places[start : start + batch_size]


def map_by_shape(
    work: Callable[[list[int]], Iterable[Result]], shapes: Sequence[Hashable], batch_size: int
) -> list[Result]:
    """Call `work` with the places of each batch, and return its results in the items' order."""
    results: dict[int, Result] = {}
    for places in batches_by_shape(shapes, batch_size):
        results.update(zip(places, work(places), strict=True))
    return [results[place] for place in range(len(shapes))]
