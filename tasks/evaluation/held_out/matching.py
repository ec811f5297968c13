"""Reading the entries of a dataset's indexes, and finding the same images in another dataset."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.runtime.mapping import map_once_it_pays
from infra.storage.manifest import File, Manifest
from models.conditions import resize
from tasks.data.shards import ShardSet, images_of, read_images, read_index
from tasks.evaluation.held_out.copies import Place

_PAIRS_LOOKED_AT = 16
_MIN_CORRELATION = 0.97


class IndexEntry(NamedTuple):
    split: str
    shard: int
    row: int
    image: str
    """Its image's id."""
    origin: str
    captions: list[str]

    @property
    def place(self) -> Place:
        return self.split, self.shard, self.row


def entries(
    output: Manifest, wanted: pc.Expression, names: Iterable[str] | None = None
) -> Iterator[IndexEntry]:
    """Yield the wanted rows of the named indexes of shards or of tokens, or else of all."""
    if names is None:
        names = sorted(name for name in output.files if name.endswith(".parquet"))
    indexes = [(name, output.files[name]) for name in names]
    return itertools.chain.from_iterable(
        map_once_it_pays(functools.partial(_Finder, wanted), indexes)
    )


@dataclass(frozen=True)
class _Finder:
    wanted: pc.Expression

    def __call__(self, named: tuple[str, File]) -> list[IndexEntry]:
        split, shard = named[0].removesuffix(".parquet").split("/")
        index = read_index(named[1])
        columns = {"row": np.arange(len(index)), "image": images_of(index)}
        columns |= {name: index[name] for name in ("origin", "captions")}
        rows = pa.table(columns).filter(self.wanted).to_pylist()
        return [IndexEntry(split, int(shard), **row) for row in rows]


def counterparts(
    wanted: Sequence[IndexEntry], own: ShardSet, other: ShardSet
) -> dict[str, list[IndexEntry]]:
    """Find the entries in `other` for each wanted image of `own`, by its id in `own`.

    An image's id changes when it is saved again, and may when it is read at another size. Files
    that kept their names count as the same images if they also look alike.
    """
    images = {each.image for each in wanted}
    origins = {each.origin for each in wanted}
    found = defaultdict(list)
    by_origin = {}
    for entry in entries(other.manifest, among("image", images) | among("origin", origins)):
        if entry.image in images:
            found[entry.image].append(entry)
        else:
            by_origin[entry.origin] = entry
    missing = (each for each in wanted if each.image not in found)
    pairs = [(each, by_origin[each.origin]) for each in missing if each.origin in by_origin]
    if pairs and (own.policy != other.policy or _look_alike(pairs, own, other)):
        for before, after in pairs:
            found[before.image].append(after)
    return dict(found)


def _look_alike(pairs: list[tuple[IndexEntry, IndexEntry]], *datasets: ShardSet) -> bool:
    """Judge all the pairs by a few, since each may cost the download of two tars."""

    def pixels(entry: IndexEntry, shards: ShardSet) -> np.ndarray:
        shard = shards.shards(entry.split)[entry.shard]
        (image,) = read_images(shard, [entry.row])
        height, width, _ = shards.policy.shape  # The two may lie in different buckets.
        return resize(image, height, width).ravel()

    few = pairs[:: -(-len(pairs) // _PAIRS_LOOKED_AT)]
    with np.errstate(invalid="ignore"):  # A blank image correlates with nothing.
        correlations = [np.corrcoef(np.stack([*map(pixels, pair, datasets)]))[0, 1] for pair in few]
    return 2 * sum(each > _MIN_CORRELATION for each in correlations) > len(few)


def among(column: str, values: Iterable[str]) -> pc.Expression:
    return pc.field(column).isin(pa.array(list(values), pa.string()))


def about(count: int, total: int) -> pc.Expression:
    """Select about `count` of `total` images. Ids are hashes, so the lowest are a fair sample."""
    return pc.field("image") < (f"{16**8 * count // total:08x}" if total > count else "g")
