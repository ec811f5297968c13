"""What curation did: one self-contained page of HTML, and a few lines for a terminal or a run."""

import io
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import Manifest
from tasks.data.check.report import counted, sources_shown
from tasks.data.shards import REPORT
from tasks.reporting.inlining import jpeg_url
from tasks.stages.curate.table import Table

_THUMBNAIL = 128
_PER_SECTION = 36
_PER_GROUP = 6
_NUM_GROUPS = 8
_NUM_COPIED = 24
_MAX_CAPTIONS = 3
_SOURCE_LINE = (
    "{name}: {read:,} read, {kept:,} kept, {rejected:,} rejected, {dropped:,} dropped, "
    "{share:.0%} of training"
)
_KEPT = "reason IS NULL"
_USABLE = "FROM captions WHERE NOT removed"

_CARD = """
SELECT number, origin AS path, reason, detail, view_tar, view_offset, view_size,
    iif(width, width || ' x ' || height, '') AS size
FROM samples WHERE number = ?
"""
_CARD_CAPTIONS = f"""
SELECT text, by_model, score, removed FROM captions WHERE number = ?
ORDER BY score, text LIMIT {_MAX_CAPTIONS}
"""

_Card = dict[str, Any]
"""What the page shows of one image: the columns of `_CARD`, its captions and a thumbnail."""


def facts(curated: Manifest) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each line of the summary."""
    counts = curated.metrics
    details = curated.details
    yield "Read", f"{counts['read']:,}"
    yield "Kept", f"{counts['kept']:,}"
    for name, reasons in [("rejected", details["rejected"]), ("dropped", details["reasons"])]:
        why = counted(reasons.items())
        yield name.capitalize(), f"{counts[name]:,} ({why})" if why else f"{counts[name]:,}"
    if details["captioner"]:
        by = details["captioner"]
        yield "Model-labelled", f"{counts['model_labelled']:,} captions, written by {by}"
    for source in sources_shown(details):
        yield "Source", _SOURCE_LINE.format(**source)


def html_report(curated: Manifest, table: Table) -> str:
    gallery = _Gallery(table)
    worst = "SELECT number FROM captions WHERE score NOT NULL GROUP BY 1 ORDER BY min(score)"
    template = Path(__file__).with_name(REPORT).read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        facts=list(facts(curated)),
        notes=curated.details["notes"],
        captioner=curated.details["captioner"],
        copies=list(gallery.copies()),
        worst=gallery.cards(f"{worst} LIMIT {_PER_SECTION}"),
        dropped=[
            (reason, count, gallery.some("reason = ?", _PER_SECTION, reason))
            for reason, count in curated.details["reasons"].items()
            if reason != "near duplicate"
        ],
        written=gallery.some(f"number IN (SELECT number {_USABLE} AND by_model)", _PER_SECTION),
        folders=list(gallery.folders()),
        captions=list(gallery.captions()),
        kept=gallery.some(_KEPT, _PER_SECTION),
    )


class _Gallery:
    """Chooses the images that the page shows."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._db = table.db

    def some(self, condition: str, count: int, *values: object) -> list[_Card]:
        """Sample the images that meet a condition. Ids are hashes, so the first few are fair."""
        query = f"SELECT number FROM samples WHERE {condition} ORDER BY id LIMIT {count}"
        return self.cards(query, *values)

    def cards(self, query: str, *values: object) -> list[_Card]:
        """Return a card for each sample whose number the query gives."""
        cursor = self._db.cursor()
        cursor.row_factory = sqlite3.Row
        numbers = self._db.execute(query, values).fetchall()
        cards = [dict(cursor.execute(_CARD, number).fetchone()) for number in numbers]
        for card, thumbnail in zip(cards, fetch.concurrently(self._thumbnail, cards), strict=True):
            card["thumbnail"] = thumbnail
            card["captions"] = self._db.execute(_CARD_CAPTIONS, [card["number"]]).fetchall()
        return cards

    def copies(self) -> Iterator[tuple[int, list[_Card]]]:
        """Yield the size of each of the largest groups, and its original with some copies."""
        for original, count in self._db.execute(
            "SELECT original, count(*) FROM samples WHERE original NOT NULL "
            f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_NUM_COPIED}"
        ).fetchall():
            first = self.cards("SELECT ?", original)
            yield count + 1, first + self.some("original = ?", _PER_GROUP - 1, original)

    def folders(self) -> Iterator[dict[str, Any]]:
        if self._table.one("SELECT count(DISTINCT folder) FROM samples") > 1:
            yield from self._largest("folder", "samples", "folder = ?")

    def captions(self) -> Iterator[dict[str, Any]]:
        having = f"number IN (SELECT number {_USABLE} AND text = ?)"
        return self._largest("text", "samples JOIN captions USING (number)", having)

    def _largest(self, column: str, rows: str, condition: str) -> Iterator[dict[str, Any]]:
        """Yield a column's most common values. `condition` finds the samples that have one."""
        total, total_kept = self._db.execute(
            f"SELECT count(*), sum({_KEPT}) FROM samples"
        ).fetchone()
        for name, count, kept in self._db.execute(
            f"SELECT {column}, count(*), sum({_KEPT}) FROM {rows} GROUP BY 1 HAVING count(*) > 1 "
            f"ORDER BY 2 DESC, 1 LIMIT {_NUM_GROUPS}"
        ).fetchall():
            shares = {"share": count / total, "kept_share": kept / (total_kept or 1)}
            cards = self.some(condition, _PER_GROUP, name)
            yield {"name": name, "count": count, "kept": kept, "cards": cards} | shares

    def _thumbnail(self, card: _Card) -> str:
        """Return a small JPEG as an address, or nothing for an image that was not found again."""
        if card["view_tar"] is None:
            return ""
        url = self._table.view_tars[card["view_tar"]].file.url
        start = card["view_offset"]
        jpeg = storage.read_bytes(url, start, start + card["view_size"])
        image = Image.open(io.BytesIO(jpeg))
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        return jpeg_url(image, quality=80)
