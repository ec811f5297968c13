"""From a ledger's rows to samples: merged, named, split and counted."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from infra.errors import UserError
from tasks.data.config import DataConfig
from tasks.data.ingest.dataset_counts import DIGESTS, Tally
from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rows import RANKS, split_score
from tasks.data.scratch import insert

_NUM_EXAMPLES = 3

_SCHEMA = """
CREATE TABLE samples (held_out INT, id TEXT, picture TEXT, captions TEXT, origin TEXT,
    tar TEXT, record INT, offset INT, size INT, number INT,
    source TEXT, place TEXT, width INT, height INT, file_size INT, content TEXT, num_rows INT)
"""
# Records of one name go by their containers' names, and not by which was read first.
_KEPT_ROWS = """
SELECT picture, held_out, name, url IS NULL, place, captions, grp, width, height, srgb,
    source, coalesce(rows.size, contents.size), content,
    tar, record, offset, contents.size, rows.rowid
FROM rows JOIN contents USING (content) WHERE picture NOT NULL
ORDER BY picture, held_out, name, url IS NULL, source,
    iif(url IS NULL, substr(place, 1, instr(place, ':')), ''), rows.rowid
"""


class _KeptRow(NamedTuple):
    image_id: str
    from_eval_source: int
    name: str
    is_packed: int
    place: str
    captions: str
    group: str | None
    width: int
    height: int
    srgb: str | None
    source: int
    file_size: int | None
    content: str
    tar: str | None
    record: int | None
    offset: int | None
    size: int | None
    number: int


def make_samples(ledger: Ledger, cutoff: int) -> tuple[Tally, dict[str, str]]:
    """Fill the table `samples`, in which rows that name the same image are one.

    Scores below `cutoff` are held out. The digests are those of format 1, over all in their order.
    """
    tally = Tally()
    counts = tally.counts
    height, width, _ = ledger.config.policy.shape
    duplicates = tally.examples.setdefault("duplicates", [])
    in_order = {name: hashlib.sha256() for name in DIGESTS}

    def digest(name: str, text: str) -> None:
        in_order[name].update(data := text.encode())
        counts[name] += int.from_bytes(hashlib.sha256(data).digest()[:16])

    def samples() -> Iterator[tuple[object, ...]]:
        for image_id, rows in _by_image(ledger):
            counts["pictures"] += 1
            counts["overlap"] += rows[0].from_eval_source != rows[-1].from_eval_source
            # An image's copies go to one side together, even from different groups.
            leader = ledger.leaders.get(image_id, image_id)
            is_drawn = min(split_score(leader, row.group) for row in rows) < cutoff
            counts["copies"] += leader != image_id and rows[0].group is None
            for from_eval_source, side in itertools.groupby(rows, lambda row: row.from_eval_source):
                held_out = bool(from_eval_source) or is_drawn
                merged = [_merge(list(same)) for _, same in itertools.groupby(side, _name)]
                counts["num_eval" if held_out else "num_train"] += len(merged)
                counts["duplicates"] += len(merged) - 1
                if len(merged) > 1 and len(duplicates) < _NUM_EXAMPLES:
                    duplicates.append([_origin(row) for row, *_ in merged[:_NUM_EXAMPLES]])
                colours = "".join(sorted(row.srgb for row, *_ in merged if row.srgb))
                digest("pixels", f"{image_id} {held_out} {len(merged)}\n{colours}")
                merged.sort(key=lambda each: sorted(each[1]))
                for copy, (row, texts, num_rows) in enumerate(merged, 1):
                    digest("captions", json.dumps([image_id, held_out, sorted(texts)]))
                    tally.add_sample(row.width, row.height, texts)
                    yield (
                        *(held_out, image_id if copy == 1 else f"{image_id}-{copy}", image_id),
                        *(json.dumps(texts), _origin(row), *row[-5:]),
                        *(ledger.sources[row.source].name, row.place),
                        *(row.width, row.height, row.file_size, row.content, num_rows),
                    )
            for row in rows:
                counts[f"tar {row.tar}"] += 1
                sides = row.width * height, row.height * width  # In units of the model's shape.
                counts["long"] += max(sides) >= 2 * min(sides)

    ledger.db.execute(_SCHEMA)
    insert(ledger.db, "samples", samples())
    _count_rows(ledger, tally)
    return tally, {name: each.hexdigest()[:24] for name, each in in_order.items()}


def _count_rows(ledger: Ledger, tally: Tally) -> None:
    db = ledger.db
    query = "SELECT source, count(*), sum(cut), sum(split > 0) FROM rows GROUP BY 1"
    for source, read, cut, split in db.execute(query):
        tally.counts.update({"read": read, f"source {source}": read})
        tally.counts.update({"captions_cut": cut, "split_files": split})
    for name, query in {
        "prose": "SELECT count(*), min(place) FROM rows WHERE split = 2",
        "uncaptioned": "SELECT count(*), min(origin) FROM samples WHERE captions = '[]'",
    }.items():
        tally.counts[name], example = db.execute(query).fetchone()
        tally.examples[name] = [example] if example else []
    # A sheet shows only a sample's first caption, and training draws on them all.
    first = ledger.values("SELECT captions FROM samples ORDER BY number LIMIT 1")
    tally.examples["captions"] = [json.loads(each)[:_NUM_EXAMPLES] for each in first]


def require_both_splits(ledger: Ledger, tally: Tally) -> None:
    config = ledger.config
    counts = tally.counts
    for column, sources in _users_of(ledger, "group_column").items():
        if not ledger.one(f"SELECT count(grp) FROM rows WHERE source IN ({sources})"):
            raise UserError(f"No row has a value for data.group_column={column}. Check its name.")
    for column, sources in _users_of(ledger, "caption_column").items():
        captioned = f"SELECT count(*) FROM rows WHERE captions != '[]' AND source IN ({sources})"
        if config.keep_uncaptioned and not ledger.one(captioned):
            raise UserError(f"No row has a value for data.caption_column={column}. Check its name.")
    if counts["num_train"] and counts["num_eval"]:
        return
    if config.eval_source is not None:
        empty = "eval_source" if counts["num_train"] else "source"
        raise UserError(f"data.{empty} has no usable sample. `tessera check` lists its rejects.")
    unit = "image" if counts["pictures"] == 1 else f"group by {config.group_column}"
    raise UserError(
        f"The data have only one distinct {unit}, and training needs another to hold out. "
        "Add more, or set data.eval_source."
    )


def _users_of(ledger: Ledger, setting: str) -> dict[str, str]:
    """For each value of a setting, the numbers of the sources that have it, as an SQL list."""
    users = defaultdict(list)
    for number, source in enumerate(ledger.sources):
        users[getattr(source.config, setting)].append(str(number))
    return {value: ",".join(numbers) for value, numbers in users.items() if value}


def _by_image(ledger: Ledger) -> Iterator[tuple[str, list[_KeptRow]]]:
    rows = map(_KeptRow._make, ledger.db.execute(_KEPT_ROWS))
    for image_id, same in itertools.groupby(rows, lambda row: row.image_id):
        yield image_id, list(same)


def plain_cutoff(config: DataConfig) -> int:
    return 0 if config.eval_source is not None else int(config.eval_fraction * RANKS)


def cutoff_for(ledger: Ledger) -> int:
    """The plain one, unless a split would be empty with it."""
    if ledger.config.eval_source is not None:
        return 0

    def score(image_id: str, group: str | None) -> int:
        return split_score(ledger.leaders.get(image_id, image_id), group)

    ledger.db.create_function("split_score", 2, score)
    lowest, highest = ledger.db.execute(
        "SELECT min(score), max(score) FROM (SELECT min(split_score(picture, grp)) AS score "
        "FROM rows JOIN contents USING (content) WHERE picture NOT NULL GROUP BY picture)"
    ).fetchone()
    if lowest is None:
        return 0
    if lowest == highest and ledger.leaders:
        # All the images look like one. They can still be trained on, though no comparison will
        # accept those that are held out.
        ledger.leaders.clear()
        return cutoff_for(ledger)
    return min(max(plain_cutoff(ledger.config), lowest + 1), highest)


def _name(row: _KeptRow) -> str:
    return row.name


def _merge(rows: list[_KeptRow]) -> tuple[_KeptRow, list[str], int]:
    texts = dict.fromkeys(text for row in rows for text in json.loads(row.captions))
    return rows[0], list(texts), len(rows)


def _origin(row: _KeptRow) -> str:
    """A file's name rather than its line, so that reordering rows changes no index."""
    return row.place if row.is_packed else row.name
