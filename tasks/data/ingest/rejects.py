"""The rows of a ledger that could not be used."""

from collections.abc import Iterator

from tasks.data.ingest.ledger import Ledger
from tasks.data.sources.base import Reject

_NUM_EXAMPLES = 3


def all_rejects(ledger: Ledger) -> Iterator[tuple[str, str, str]]:
    """(place, reason, detail), in the source's order."""
    return ledger.db.execute("SELECT place, reason, detail FROM rejects ORDER BY number")


def count_reasons(ledger: Ledger) -> dict[str, int]:
    query = "SELECT reason, count(*) FROM rejects WHERE reason NOT NULL GROUP BY 1 ORDER BY 2 DESC"
    return dict(ledger.db.execute(query))


def example_rejects(ledger: Ledger, reasons: dict[str, int]) -> list[Reject]:
    query = "SELECT place, reason, detail FROM rejects WHERE reason = ? ORDER BY number LIMIT ?"
    return [
        Reject(*row)
        for reason in reasons
        for row in ledger.db.execute(query, [reason, _NUM_EXAMPLES])
    ]


def too_many_rejects(ledger: Ledger, read: int | None = None) -> str | None:
    """Why the stage must fail, if it must. Before decoding, this counts the scan's rejects.

    `read` is the number of rows, where the ledger holds only some.
    """
    config = ledger.config
    reasons = count_reasons(ledger)
    read = read or ledger.one("SELECT count(*) FROM rows")
    rejected = sum(reasons.values())
    if not read:
        return f"The data source has no rows, read as {' and '.join(ledger.formats)}. Add some."
    if rejected < read and rejected <= config.max_reject_rate * read:
        return None
    if rejected == read:
        lines = [f"No sample is usable: all {read:,} were rejected."]
    else:
        lines = [
            f"{rejected:,} of {read:,} rows were rejected, which is over "
            f"data.max_reject_rate={config.max_reject_rate}. Mend them, or raise it."
        ]
    lines += [f"  {e.where}: {e.reason}: {e.detail}" for e in example_rejects(ledger, reasons)]
    if reasons.keys() & {"no caption", "no image"}:
        lines.append("Name fields with data.image_column, caption_column or caption_template.")
    return "\n".join([*lines, *ledger.notes, "`tessera check` lists every reject."])
