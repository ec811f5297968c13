"""Finding the images of one dataset in another, and the held-out ones that no model trained on."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from infra.runtime.mapping import map_once_it_pays
from infra.storage.manifest import DamagedError, File, Manifest
from tasks.artifacts.kinds import source
from tasks.data.dedup.stored import StoredImages
from tasks.data.dedup.thumbnails import Thumbnails
from tasks.data.shards import ShardSet, images_of, read_images, read_index
from tasks.evaluation.held_out.copies import (
    Place,
    have_copies,
    one_of_each_unseen,
    thumbnails_at,
    training_images,
)
from tasks.evaluation.held_out.training_history import TrainingHistory, training_indexes
from tasks.training.data.shuffle import spread

_MAX_SAMPLES = 4096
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
    """The wanted rows of the indexes of shards or of tokens."""
    indexes = [
        (name, output.files[name]) for name in (_index_names(output) if names is None else names)
    ]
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
    """The entries in `other` for each wanted image of `own` that is there, by its hash in `own`.

    An image's id changes when it is saved again, and may when it is read at another size. Files
    that kept their names count as the same images if they also look alike.
    """
    images = {each.image for each in wanted}
    origins = {each.origin for each in wanted}
    found = defaultdict(list)
    by_origin = {}
    for entry in entries(other.manifest, _among("image", images) | _among("origin", origins)):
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
    """A few speak for all, since each may cost the download of two tars."""

    def pixels(entry: IndexEntry, shards: ShardSet) -> np.ndarray:
        shard = shards.shards(entry.split)[entry.shard]
        return read_images(shard, [entry.row], shards.policy).ravel()

    few = pairs[:: -(-len(pairs) // _PAIRS_LOOKED_AT)]
    with np.errstate(invalid="ignore"):  # A blank image correlates with nothing.
        correlations = [np.corrcoef(np.stack([*map(pixels, pair, datasets)]))[0, 1] for pair in few]
    return 2 * sum(each > _MIN_CORRELATION for each in correlations) > len(few)


def unseen_samples(
    tokens: Manifest, histories: Sequence[TrainingHistory], rival: Manifest | None = None
) -> list[list[int]]:
    """List the (shard, row) of held-out samples that are fair to compare models on.

    There is one for each image of which none of the `histories` has any copy. `rival` is the other
    model's tokens, in which the same images may have other hashes.
    """
    drawn = set(map(tuple, spread(tokens.details["shard_sizes"]["eval"], _MAX_SAMPLES).tolist()))
    names = sorted({f"eval/{shard:05}.parquet" for shard, _ in drawn})
    held_out = entries(tokens, pc.scalar(True), names)
    by_image = {each.image: each for each in held_out if (each.shard, each.row) in drawn}
    candidates = list(by_image.values())

    own = source(tokens, "shards")
    other = rival and source(rival, "shards")
    elsewhere = []
    if own and other and own.inputs["pixels"] != other.inputs["pixels"]:
        found = counterparts(candidates, ShardSet(own), ShardSet(other))
        elsewhere.append((ShardSet(other), found))
    meant = {image: image for image in by_image}
    for _, found in elsewhere:
        meant |= {each.image: image for image, same in found.items() for each in same}
    seen = {meant[image] for image in _trained_on(meant.keys(), histories)}

    if own is None:
        unseen = [each for each in candidates if each.image not in seen]
    else:
        datasets = filter(None, (e.tokens and source(e.tokens, "shards") for e in histories))
        trained = training_images(map(ShardSet, datasets))
        trained += dict.fromkeys(images for each in histories for images in each.removed_images)
        unseen = without_copies(candidates, ShardSet(own), seen, trained, elsewhere)
    return sorted([each.shard, each.row] for each in unseen)


def without_copies(
    candidates: Sequence[IndexEntry],
    own: ShardSet,
    seen: Container[str],
    trained: Sequence[StoredImages],
    elsewhere: Iterable[tuple[ShardSet, Mapping[str, Sequence[IndexEntry]]]],
) -> list[IndexEntry]:
    """Keep one entry for each image of `own` that is not `seen` and has no copy in `trained`.

    `elsewhere` has other datasets, each with the candidates' counterparts in it. An image that was
    padded there and cropped here is looked for in both forms.
    """
    thumbnails = thumbnails_at(own, [each.place for each in candidates])
    forms = [thumbnails]
    owners = list(range(len(candidates)))
    searched = {(own.policy, each.image) for each in candidates}
    for other, found in elsewhere:
        places = []
        for number, candidate in enumerate(candidates):
            for same in found.get(candidate.image, []):
                if (other.policy, same.image) not in searched:
                    searched.add((other.policy, same.image))
                    places.append(same.place)
                    owners.append(number)
        with contextlib.suppress(DamagedError):  # `have_copies` warns of an old tar that is lost.
            forms.append(thumbnails_at(other, places))
        del owners[sum(map(len, forms)) :]
    is_seen = np.array([each.image in seen for each in candidates], bool)
    is_seen[np.array(owners, np.int64)[have_copies(Thumbnails.join(forms), trained)]] = True
    return [candidates[number] for number in one_of_each_unseen(thumbnails, is_seen)]


def _trained_on(images: Collection[str], histories: Sequence[TrainingHistory]) -> Iterator[str]:
    """Yield those of the ids that are themselves in any of the histories."""
    wanted = pa.array(list(images), pa.string())
    searched: set[str] = set()
    for each in histories:
        yield from each.removed_image_ids.filter(
            pc.is_in(each.removed_image_ids, wanted)
        ).to_pylist()
        if tokens := each.tokens:
            names = _index_names(tokens, "train/")
            names = [name for name in names if tokens.files[name].sha256 not in searched]
            yield from (entry.image for entry in entries(tokens, _among("image", images), names))
            searched.update(training_indexes(tokens))


def _index_names(output: Manifest, prefix: str = "") -> list[str]:
    return sorted(n for n in output.files if n.startswith(prefix) and n.endswith(".parquet"))


def _among(column: str, values: Iterable[str]) -> pc.Expression:
    return pc.field(column).isin(pa.array(list(values), pa.string()))
