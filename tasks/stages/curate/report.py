"""What curation did: one self-contained page of HTML, and a few lines for a terminal or a run."""

import io
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from infra import storage
from infra.storage import fetch
from infra.storage.manifest import Manifest
from tasks.data.check.report import counted, one_line, sources_shown
from tasks.data.shards import REPORT
from tasks.reporting.inlining import jpeg_url
from tasks.stages.curate.table import Table

_THUMBNAIL = 128
_PER_SECTION = 36
_PER_GROUP = 6
_NUM_GROUPS = 8
_NUM_COPIED = 24
_MAX_CARDS = 240
"""In a section that has every image of its kind. Each costs a read and about 5 KB of the page."""
_MAX_COPIES = 17  # With their original, three rows of a group.
_MAX_CAPTIONS = 3
_COPY = "near duplicate"
_SOURCE_LINE = (
    "{name}: {read:,} read, {kept:,} kept, {rejected:,} rejected, {dropped:,} dropped, "
    "{share:.0%} of training"
)
_KEPT = "reason IS NULL"
_USABLE = "FROM captions WHERE NOT removed"

_CARD = """
SELECT number, origin AS path, reason, detail, pinned, view_tar, view_offset, view_size,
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
    copies, other_copies = gallery.copies()
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        facts=list(facts(curated)),
        notes=curated.details["notes"],
        captioner=curated.details["captioner"],
        in_view={"cards": _PER_SECTION, "groups": _NUM_COPIED, "copies": _PER_GROUP},
        pinned=gallery.every("pinned"),
        copies=copies,
        other_copies=other_copies,
        worst=gallery.cards(f"{worst} LIMIT {_PER_SECTION}"),
        dropped=[
            (reason, num_rows, gallery.every("reason = ?", reason))
            for reason, num_rows in curated.details["reasons"].items()
            if reason != _COPY
        ],
        written=gallery.sample(f"number IN (SELECT number {_USABLE} AND by_model)"),
        folders=list(gallery.folders()),
        captions=list(gallery.captions()),
        kept=gallery.sample(_KEPT),
    )


@dataclass(frozen=True)
class _Section:
    """Some images of one kind."""

    count: int
    cards: list[_Card]
    lines: Sequence[str] = ()
    """In a section that leaves no image out, a line of text for each that has no card."""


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

    def sample(self, condition: str) -> _Section:
        count = self._table.one(f"SELECT count(*) FROM samples WHERE {condition}")
        return _Section(count, self.some(condition, _PER_SECTION))

    def every(self, condition: str, *values: object) -> _Section:
        """Return all the images that meet a condition: as many cards as fit, and then lines."""
        cards = self.some(condition, _MAX_CARDS, *values)
        lines = self._lines(cards, condition, *values)
        return _Section(len(cards) + len(lines), cards, lines)

    def copies(self) -> tuple[list[_Section], list[str]]:
        """Return the largest groups, each with its original first, and lines for other copies."""
        groups = []
        shown: list[_Card] = []
        for original, count in self._db.execute(
            "SELECT original, count(*) FROM samples WHERE original NOT NULL "
            f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_MAX_CARDS}"
        ).fetchall():
            if len(shown) >= 2 * _MAX_CARDS:
                break
            cards = self.cards("SELECT ?", original)
            cards += self.some("original = ?", _MAX_COPIES, original)
            groups.append(_Section(count + 1, cards))
            shown += cards
        return groups, self._lines(shown, "reason = ?", _COPY)

    def _lines(self, shown: Sequence[_Card], condition: str, *values: object) -> list[str]:
        """Name each image that meets a condition and is not among those shown."""
        numbers = {card["number"] for card in shown}
        query = f"SELECT number, origin, detail FROM samples WHERE {condition} ORDER BY origin"
        return [
            one_line(path) + (f"\t{one_line(detail)}" if detail else "")
            for number, path, detail in self._db.execute(query, values)
            if number not in numbers
        ]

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
