"""From a ledger's rows to samples: merged, named, put into a split, and counted.

Rows that have the same image under the same name are one sample, with all of their captions. The
same image under another name is a sample of its own, which is counted as a duplicate.
"""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from infra.errors import UserError
from infra.images import ImagePolicy, kept_share
from tasks.data.ingest.dataset_counts import NUM_EXAMPLES, DatasetCounts
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rows import HELD_OUT, split_score
from tasks.data.scratch import insert

_SCHEMA = """
CREATE TABLE samples (held_out INT, id TEXT, captions TEXT, source TEXT, num_rows INT,
    picture TEXT, origin TEXT, place TEXT, width INT, height INT, file_size INT, content TEXT,
    tar TEXT, record INT, offset INT, size INT, number INT)
"""
# A sample's origin is its file's name rather than its line, so that reordering rows changes no
# index. Records of one name go by their containers' names, and not by which was read first.
_KEPT_ROWS = """
SELECT held_out, name, captions, grp, srgb, source,
    picture, iif(url IS NULL, place, name), place, width, height,
    coalesce(rows.size, contents.size), content, tar, record, offset, contents.size, rows.rowid
FROM rows JOIN contents USING (content) WHERE picture NOT NULL
ORDER BY picture, held_out, name, url IS NULL, source,
    iif(url IS NULL, substr(place, 1, instr(place, ':')), ''), rows.rowid
"""


class _KeptRow(NamedTuple):
    from_eval_source: int
    name: str
    captions: str
    group: str | None
    srgb_id: str | None
    source: int
    # The rest go into the table `samples` as they are.
    image_id: str
    origin: str
    place: str
    width: int
    height: int
    file_size: int | None
    content: str
    tar: str | None
    record: int | None
    offset: int | None
    size: int | None
    number: int


_FIRST_COPIED = _KeptRow._fields.index("image_id")


def make_samples(ledger: Ledger, cutoff: int, policy: ImagePolicy | None = None) -> DatasetCounts:
    """Fill the ledger's table `samples`, holding out as `Ledger.holds_out` says.

    The counts say what `policy` would crop and enlarge. By default it is the ledger's own.
    """
    totals = DatasetCounts(examples={"duplicates": []})
    ledger.db.execute(_SCHEMA)
    insert(ledger.db, "samples", _samples(ledger, cutoff, policy or ledger.config.policy, totals))
    _count_rows(ledger, totals)
    return totals


def _samples(
    ledger: Ledger, cutoff: int, policy: ImagePolicy, totals: DatasetCounts
) -> Iterator[tuple[object, ...]]:
    """Yield the rows of the table `samples`, image by image, and count them in `totals`."""
    counts = totals.counts
    kept_rows = map(_KeptRow._make, ledger.db.execute(_KEPT_ROWS))
    for image_id, same_image in itertools.groupby(kept_rows, attrgetter("image_id")):
        rows = list(same_image)
        leader = ledger.leaders.of(image_id)
        counts["pictures"] += 1
        counts["overlap"] += rows[0].from_eval_source != rows[-1].from_eval_source
        counts["copies"] += leader != image_id and rows[0].group is None
        if any(row.group == HELD_OUT for row in rows):
            counts["held_out_by_source"] += 1
        for row in rows:
            counts[f"tar {row.tar}"] += 1
        counts.update(_effects_of_fitting(policy, rows[0].width, rows[0].height))

        # An image's rows go to one side together, even from different groups.
        is_drawn = any(ledger.holds_out(split_score(leader, row.group), cutoff) for row in rows)
        for from_eval_source, side in itertools.groupby(rows, attrgetter("from_eval_source")):
            held_out = bool(from_eval_source) or is_drawn
            yield from _samples_of_image(ledger, side, image_id, held_out, totals)


@functools.lru_cache(maxsize=4096)  # A few cameras make most of a dataset's sizes.
def _effects_of_fitting(policy: ImagePolicy, width: int, height: int) -> Counter[str]:
    """Count what the policy does to one image of this size."""
    own = policy.for_image(width, height)
    shape = own.shape[:2]
    kept = kept_share(width, height, shape) if own.fit == "crop" else 1
    scales = shape[0] / height, shape[1] / width
    scale = max(scales) if own.fit == "crop" else min(scales)
    counts = Counter(fitted=1, long=int(kept <= 0.5), enlarged=int(scale > 1))
    counts["cropped_thousandths"] = round(1000 * (1 - kept))
    if policy.buckets:
        counts[f"bucket {shape[1]} by {shape[0]}"] = 1
    return counts


def _samples_of_image(
    ledger: Ledger, rows: Iterator[_KeptRow], image_id: str, held_out: bool, totals: DatasetCounts
) -> Iterator[tuple[object, ...]]:
    """Yield and count a sample for each name that an image has in one split."""
    counts = totals.counts
    samples = []  # The first row of each name, its captions, and its number of rows.
    for _, same_name in itertools.groupby(rows, attrgetter("name")):
        merged = list(same_name)
        distinct = dict.fromkeys(text for row in merged for text in json.loads(row.captions))
        samples.append((merged[0], list(distinct), len(merged)))

    counts["num_eval" if held_out else "num_train"] += len(samples)
    counts["duplicates"] += len(samples) - 1
    if len(samples) > 1 and len(totals.examples["duplicates"]) < NUM_EXAMPLES:
        totals.examples["duplicates"].append([row.origin for row, *_ in samples[:NUM_EXAMPLES]])
    colours = "".join(sorted(row.srgb_id for row, *_ in samples if row.srgb_id))
    totals.add_to_digest("pixels", f"{image_id} {held_out} {len(samples)}\n{colours}")

    # Duplicates are numbered by their captions, so that renaming a file changes no id.
    samples.sort(key=lambda sample: sorted(sample[1]))
    for number, (row, captions, num_rows) in enumerate(samples, 1):
        totals.add_to_digest("captions", json.dumps([image_id, held_out, sorted(captions)]))
        counts[f"width {row.width}"] += 1
        counts[f"height {row.height}"] += 1
        counts[f"captions_per_sample {len(captions)}"] += 1
        for caption in captions:
            counts[f"caption_length {len(caption)}"] += 1
        sample_id = image_id if number == 1 else f"{image_id}-{number}"
        source = ledger.sources[row.source].name
        yield held_out, sample_id, json.dumps(captions), source, num_rows, *row[_FIRST_COPIED:]


def _count_rows(ledger: Ledger, totals: DatasetCounts) -> None:
    """Add the counts and the examples that the database can give by itself."""
    query = "SELECT source, count(*), sum(cut), sum(split = 1) FROM rows GROUP BY 1"
    for source, read, cut, split in ledger.db.execute(query):
        totals.counts.update(
            {"read": read, f"source {source}": read, "captions_cut": cut, "split_files": split}
        )
    for name, query in {
        "prose": "SELECT count(*), min(place) FROM rows WHERE split = 2",
        "uncaptioned": "SELECT count(*), min(origin) FROM samples WHERE captions = '[]'",
    }.items():
        totals.counts[name], example = ledger.db.execute(query).fetchone()
        totals.examples[name] = [example] if example else []
    # A sheet shows only a sample's first caption, and training draws on them all.
    first = ledger.column("SELECT captions FROM samples ORDER BY number LIMIT 1")
    totals.examples["captions"] = [json.loads(captions)[:NUM_EXAMPLES] for captions in first]


def require_trainable(ledger: Ledger, totals: DatasetCounts) -> None:
    """Refuse a dataset that lacks a column which a setting names, or that has an empty split."""
    config = ledger.config
    _require_values(ledger, "group_column", "grp NOT NULL")
    if config.keep_uncaptioned:  # Otherwise rows without captions have been rejected.
        _require_values(ledger, "caption_column", "captions != '[]'")
    if totals.counts["num_train"] and totals.counts["num_eval"]:
        return
    if config.eval_source is not None:
        empty = "eval_source" if totals.counts["num_train"] else "source"
        raise UserError(f"data.{empty} has no usable sample. `tessera check` lists its rejects.")
    unit = "image" if totals.counts["pictures"] == 1 else f"group by {config.group_column}"
    raise UserError(
        f"The data have only one distinct {unit}, and training needs another to hold out. "
        "Add more, or set data.eval_source."
    )


def _require_values(ledger: Ledger, setting: str, has_value: str) -> None:
    """Refuse a column that `setting` names if, in the sources that use it, no row `has_value`."""
    sources_by_column = defaultdict(list)
    for number, source in enumerate(ledger.sources):
        sources_by_column[getattr(source.config, setting)].append(str(number))
    for column, sources in sources_by_column.items():
        query = f"SELECT count(*) FROM rows WHERE {has_value} AND source IN ({','.join(sources)})"
        if column and not ledger.scalar(query):
            raise UserError(f"No row has a value for data.{setting}={column}. Check its name.")
