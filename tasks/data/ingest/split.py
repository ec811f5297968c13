"""Choosing which images are held out.

An image has a score, which is a hash of its id, its leader's or its group's. Those that score below
`data.eval_fraction` of all possible scores are held out, which needs no record. If that leaves
fewer than `data.eval_images`, more are chosen among those that nothing can have been trained on.
Their scores are stored with the shards and with the source's history, so that they stay held out.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from infra.storage.manifest import DamagedError
from tasks.data.config import DataConfig
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rows import RANKS, split_score
from tasks.data.shards import ShardSet, images_of, read_index

EXTRA_SCORES = "extra_held_out"
"""Their name in the details of shards and of a history."""
_MOST_OF_NEW_IMAGES = 1 / 3
"""A dataset that has too few held out catches up at this rate, and learns from the rest."""

_SCORES = """
SELECT picture, split_score(picture, grp) AS score
FROM rows JOIN contents USING (content) WHERE picture NOT NULL
"""


def plain_cutoff(config: DataConfig) -> int:
    """Give the score below which `data.eval_fraction` of all possible images lie."""
    return 0 if config.eval_source is not None else int(config.eval_fraction * RANKS)


def cutoff_for(ledger: Ledger) -> int:
    """Give the plain cutoff, moved just so far that neither split of this dataset is empty."""
    if ledger.config.eval_source is not None:
        return 0
    lowest, highest = ledger.db.execute(
        f"SELECT min(low), max(low) FROM (SELECT min(score) AS low FROM ({_scores(ledger)}) "
        "GROUP BY picture)"
    ).fetchone()
    if lowest is None:
        return 0
    if lowest == highest and ledger.leaders:
        # All the images look like one. They can still be trained on, though no comparison will
        # accept those that are held out.
        ledger.leaders.clear()
        return cutoff_for(ledger)
    cutoff = plain_cutoff(ledger.config)
    if not ledger.extra_scores:
        cutoff = max(cutoff, lowest + 1)
    return min(cutoff, highest)


def top_up(ledger: Ledger, stored: Iterable[ShardSet] | None = ()) -> None:
    """Add to `ledger.extra_scores` until enough images are held out. The ledger has every row.

    `stored` are the datasets that models may have learned from, or None if some of them are lost.
    """
    config = ledger.config
    if not config.num_to_hold_out(RANKS):
        return
    cutoff = plain_cutoff(config)
    counts = "count(DISTINCT picture), count(DISTINCT iif(score < ?, picture, NULL))"
    query = f"SELECT {counts} FROM ({_scores(ledger)})"
    num_images, num_below = ledger.db.execute(query, [cutoff]).fetchone()
    wanted = config.num_to_hold_out(num_images)
    if num_below >= wanted and not ledger.extra_scores:
        return

    # What was held out before stays so, even from another source or at another image size.
    datasets = list(stored or ())
    ledger.extra_scores.update(*(each.manifest.details.get(EXTRA_SCORES, ()) for each in datasets))
    images: dict[int, set[str]] = defaultdict(set)
    query = f"SELECT * FROM ({_scores(ledger)}) WHERE score < ?"
    for image_id, score in ledger.db.execute(query, [int(_MOST_OF_NEW_IMAGES * RANKS)]):
        images[score].add(image_id)
    ledger.extra_scores &= images.keys()
    held_out = set[str]().union(
        *(images[score] for score in images if ledger.holds_out(score, cutoff))
    )
    if len(held_out) < wanted and stored is not None:
        with contextlib.suppress(DamagedError):  # What that dataset holds is then unknown.
            leaders = {
                each: ledger.leaders.get(each, each) for ids in images.values() for each in ids
            }
            trained = _in_training({*leaders, *leaders.values()}, datasets)
            for score, ids in sorted(images.items()):
                is_new = trained.isdisjoint([*ids, *map(leaders.get, ids)])
                if is_new and score >= cutoff and len(held_out) + len(ids - held_out) <= wanted:
                    ledger.extra_scores.add(score)
                    held_out |= ids
    if len(held_out) == num_images:  # All the others have been deleted.
        ledger.extra_scores.clear()


def _scores(ledger: Ledger) -> str:
    """Return a query for each image's scores. It has several if its rows are in several groups."""

    def score(image_id: str, group: str | None) -> int:
        return split_score(ledger.leaders.get(image_id, image_id), group)

    ledger.db.create_function("split_score", 2, score)
    return _SCORES


def _in_training(image_ids: Collection[str], datasets: Iterable[ShardSet]) -> set[str]:
    wanted = pa.array(image_ids, pa.string())
    indexes = {
        shard.index.sha256: shard.index for each in datasets for shard in each.shards("train")
    }
    found: set[str] = set()
    for index in indexes.values():
        own = images_of(read_index(index))
        found.update(own.filter(pc.is_in(own, wanted)).to_pylist())
    return found
