"""Which samples are dropped and why, and on which side of the split the others lie."""

import fnmatch
import functools
import re
import unicodedata
from collections.abc import Sequence

from infra import storage
from infra.errors import UserError
from infra.progress import Progress
from infra.text import decode
from tasks.data.check.report import counted
from tasks.data.dedup import fingerprints
from tasks.data.dedup.duplicates import Verdicts, find_copies
from tasks.data.scratch import insert
from tasks.stages.curate.config import CurateConfig
from tasks.stages.curate.table import Table

_SIZE = "width || ' x ' || height || ' pixels'"
_OWN_CAPTIONS = "FROM captions WHERE captions.number = samples.number"
_FINGERPRINT = (
    "(SELECT value FROM fingerprints AS own "
    "WHERE own.view_tar = samples.view_tar AND own.view_offset = samples.view_offset)"
)
_GROUP = "coalesce(original, number)"


def read_lists(config: CurateConfig) -> dict[str, list[str]]:
    """Return the paths on the keep list and on the drop list."""
    lists = {"keep": _read_list(config.keep), "drop": _read_list(config.drop)}
    if both := set(lists["keep"]) & set(lists["drop"]):
        raise UserError(f"{min(both)} is in both curate.keep and curate.drop. Remove it from one.")
    return lists


def _read_list(entries: Sequence[str]) -> list[str]:
    paths = []
    for entry in entries:
        if not entry.lower().endswith(".txt"):
            paths.append(entry)
        elif (content := storage.read_if_there(storage.absolute(entry))) is None:
            raise UserError(f"The list of images {storage.absolute(entry)} does not exist.")
        else:
            paths += decode(content, entry).splitlines()
    return sorted({each.strip() for each in paths} - {""})


def apply_lists(table: Table, config: CurateConfig, lists: dict[str, list[str]]) -> list[str]:
    """Decide by path, before any model looks. Return notes of entries that name no image."""
    db = table.db
    notes = []
    db.execute("CREATE TABLE listed (list TEXT, path TEXT, PRIMARY KEY (list, path))")
    insert(db, "listed", ((name, path) for name, paths in lists.items() for path in paths))
    # macOS stores accents apart from their letters, and keyboards type them as one.
    db.create_function("composed", 1, functools.partial(unicodedata.normalize, "NFC"))
    is_listed = "composed(origin) IN (SELECT composed(path) FROM listed WHERE list = ?)"
    db.execute(f"UPDATE samples SET pinned = 1 WHERE {is_listed}", ["keep"])
    table.drop("drop list", "''", is_listed, "drop")
    for name, count, example in db.execute(
        "SELECT list, count(*), min(path) FROM listed "
        "WHERE composed(path) NOT IN (SELECT composed(origin) FROM samples) GROUP BY list"
    ):
        notes.append(
            f"Entries of curate.{name} that name no image: {count:,}, such as {example}. Paths "
            f"are written like {table.one('SELECT origin FROM samples')}."
        )
    db.create_function("matches", 2, fnmatch.fnmatchcase)
    is_match = "matches(composed(origin), composed(?1))"
    for pattern in config.drop_paths:
        table.drop("path pattern", "?1", is_match, pattern)
        if not table.one(f"SELECT 1 FROM samples WHERE {is_match}", pattern):
            notes.append(f"{pattern} in curate.drop_paths matches no image's whole path.")
    return notes


def drop_junk(table: Table, config: CurateConfig) -> None:
    """Drop images that are blank, tiny or extreme in shape, or have a bad caption or none."""
    table.db.create_function("is_blank", 1, fingerprints.is_blank)
    table.db.create_function("found", 2, lambda each, text: bool(re.search(each, text, re.I)))
    if config.blank:
        table.drop("blank", _SIZE, f"is_blank({_FINGERPRINT})")
    if config.min_side:
        table.drop("tiny", _SIZE, "min(width, height) < ?", config.min_side)
    if config.max_aspect:
        longer = "max(width, height) > ? * min(width, height)"
        table.drop("extreme shape", _SIZE, longer, config.max_aspect)
    for pattern in config.drop_captions:
        matching = f"EXISTS (SELECT 1 {_OWN_CAPTIONS} AND found(?1, text))"
        table.drop("caption pattern", "?1", matching, pattern)
    # Not even the keep list can give it something to be trained with.
    table.db.execute(
        "UPDATE samples SET reason = 'no caption', detail = '' "
        f"WHERE reason IS NULL AND NOT EXISTS (SELECT 1 {_OWN_CAPTIONS})"
    )


def drop_least_similar(table: Table, share: float) -> None:
    """Remove that share of the captions, and drop the images that are left with none.

    The keep list is counted among the share, so that keeping one image drops no other.
    """
    table.db.execute(
        "UPDATE captions SET removed = 1 WHERE (number, text) IN (SELECT number, text "
        "FROM captions WHERE score NOT NULL ORDER BY score, number, text LIMIT ?) "
        "AND number NOT IN (SELECT number FROM samples WHERE pinned)",
        [round(share * table.one("SELECT count(score) FROM captions"))],
    )
    table.drop(
        "caption mismatch",
        f"(SELECT printf('similarity %.3f', max(score)) {_OWN_CAPTIONS})",
        f"NOT EXISTS (SELECT 1 {_OWN_CAPTIONS} AND NOT removed)",
    )


def drop_copies(table: Table, verdicts: Verdicts, progress: Progress) -> None:
    """Keep one of each group with all the captions, and put what is left of it on one side."""
    db = table.db
    # Of a group of copies, the one that comes first in this order is kept. An image that the user
    # has held out comes before all others.
    images = db.execute(
        f"SELECT number, {_FINGERPRINT}, min(width, height) FROM samples WHERE reason IS NULL "
        "ORDER BY held_out AND ? DESC, own_captions = '[]', width * height DESC, file_size DESC, "
        "length(origin), number",
        [table.is_split_by_user],
    )
    copies = find_copies(db, images, progress, verdicts)
    db.executemany("UPDATE samples SET original = ?2 WHERE number = ?1", copies)
    name = "(SELECT origin FROM samples AS first WHERE first.number = samples.original)"
    table.drop("near duplicate", f"'of ' || {name}", "original NOT NULL")
    _pass_on_captions(table)
    # A drawn split holds a group out only if all its copies were drawn. No earlier run has then
    # trained on any, whichever came first.
    side = "max" if table.is_split_by_user else "min"
    db.execute(
        f"UPDATE samples SET held_out = groups.side FROM (SELECT {_GROUP} AS first, "
        f"{side}(held_out) AS side FROM samples GROUP BY 1 HAVING count(*) > 1) AS groups "
        f"WHERE {_GROUP} = groups.first"
    )


def _pass_on_captions(table: Table) -> None:
    """Give each image that is kept the captions that its dropped copies came with.

    Captions do not cross a split that the user gave, which is measured as it was given.
    """
    table.db.execute(
        "INSERT OR IGNORE INTO captions (number, text, by_model, score) "
        "SELECT first.number, text, by_model, score FROM captions "
        "JOIN samples AS copy USING (number) JOIN samples AS first ON first.number = copy.original "
        "WHERE copy.reason = 'near duplicate' AND (copy.held_out = first.held_out OR NOT ?) "
        "AND NOT removed AND NOT by_model",
        [table.is_split_by_user],
    )


def require_both_splits(table: Table) -> None:
    """Move one image across if curation has emptied a side, or raise if none may be moved.

    Nothing moves to or from `data.eval_source`, nor into training from a source's own test split.
    """
    kept = "FROM samples WHERE reason IS NULL"
    sides = [side for (side,) in table.db.execute(f"SELECT DISTINCT held_out {kept}")]
    is_fixed = table.has_eval_source or (table.is_split_by_user and sides == [1])
    if len(sides) == 1 and not is_fixed:
        table.db.execute(
            f"UPDATE samples SET held_out = 1 - held_out WHERE {_GROUP} IN (SELECT {_GROUP} {kept} "
            f"AND substr(id, 1, 24) = (SELECT min(substr(id, 1, 24)) {kept}))"
        )
    if table.one(f"SELECT count(DISTINCT held_out) {kept}") < 2:
        query = "SELECT reason, count(*) FROM samples WHERE reason NOT NULL GROUP BY 1 ORDER BY 1"
        reasons = counted(table.db.execute(query))
        raise UserError(
            f"Curation leaves too few images to train on and to hold out. It dropped {reasons}. "
            "`tessera curate` shows them."
        )
