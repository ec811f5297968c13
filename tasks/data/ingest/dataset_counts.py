"""Counting what a dataset holds and what was rejected, and judging whether it can be used.

Every count is a sum over samples or rows, so a change is counted without counting the rest again.
"""

import bisect
import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tasks.data.ingest.ledger import Ledger

NUM_EXAMPLES = 3
DIGESTS = ("pixels", "captions")
_TOTALS = ("num_train", "num_eval", "pictures", "duplicates", "overlap", "read", "captions_cut")
_SPREADS = ("width", "height", "caption_length", "captions_per_sample")


@dataclass(frozen=True)
class Summary:
    """The figures of a dataset's report, as a manifest's metrics and details hold them."""

    counts: dict[str, int]
    """`read` and `kept` count rows. Rows that name the same image are one sample."""
    details: dict[str, Any]


@dataclass(frozen=True)
class DatasetCounts:
    counts: Counter[str] = field(default_factory=Counter)
    """A name with a space, such as "width 640", is one bin of a histogram."""
    examples: dict[str, list[Any]] = field(default_factory=dict)

    def add_to_digest(self, name: str, text: str) -> None:
        """Add a text to one of the `DIGESTS`, which are sums of hashes and so have no order."""
        self.counts[name] += int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])

    def replacing(self, before: "DatasetCounts", after: "DatasetCounts") -> "DatasetCounts":
        """Exchange the rows of some images. Both arguments must count all the rows of those."""
        examples = {}
        for name, own in self.examples.items():
            untouched = [each for each in own if each not in before.examples[name]]
            examples[name] = [*after.examples[name], *untouched][:NUM_EXAMPLES]
        return DatasetCounts(self.counts + after.counts - before.counts, examples)

    def histogram(self, name: str) -> dict[str, int]:
        prefix = f"{name} "
        bins = self.counts.items()
        return {key.removeprefix(prefix): count for key, count in bins if key.startswith(prefix)}

    def summary(self, ledger: Ledger, resized: bool = True) -> Summary:
        """Gather the report. The ledger must hold every reject.

        `resized` is False if files are taken as they are, so that cropping costs nothing.
        """
        reasons = _count_reasons(ledger)
        counts = {name: self.counts[name] for name in _TOTALS}
        counts["rejected"] = sum(reasons.values())
        counts["kept"] = counts["read"] - counts["rejected"]
        details: dict[str, Any] = {
            "formats": ledger.formats,
            "notes": [*ledger.notes, *self._notes(ledger, resized)],
            "by_source": self._by_source(ledger),
            "captions_from": ledger.captions_from,
            "passed_over": ledger.passed_over,
            "split_files": self.counts["split_files"],
            "captions": next(iter(self.examples["captions"]), []),
            "reasons": reasons,
            "rejects": _example_rejects(ledger, reasons),
            "duplicates": self.examples["duplicates"],
            "spreads": {name: _spread(bins) for name in _SPREADS if (bins := self.histogram(name))},
        }
        if self.counts["held_out_by_source"]:
            details["has_own_split"] = True
        # Counts that were carried over from format 2 lack these for the images of that time.
        if resized and self.counts["fitted"] == self.counts["pictures"] > 0:
            details["fitting"] = {
                "buckets": Counter(self.histogram("bucket")).most_common(),
                "cropped": self.counts["cropped_thousandths"] / 1000 / self.counts["fitted"],
                "enlarged": self.counts["enlarged"],
            }
        return Summary(counts, details)

    def _by_source(self, ledger: Ledger) -> list[dict[str, Any]]:
        query = "SELECT source, count(*) FROM rejects WHERE reason NOT NULL GROUP BY 1"
        num_rejected = dict(ledger.db.execute(query))
        figures = []
        for number, source in enumerate(ledger.sources):
            read = self.counts[f"source {number}"]
            rejected = num_rejected.get(number, 0)
            figures.append(
                {"name": source.name, "read": read, "kept": read - rejected, "rejected": rejected}
            )
        return figures

    def _notes(self, ledger: Ledger, resized: bool) -> list[str]:
        config = ledger.config
        counts = self.counts
        notes = []

        def with_example(name: str, lead_in: str) -> str:
            examples = (f", {lead_in} {each}" for each in self.examples[name][:1])
            return f"{counts[name]:,}{''.join(examples)}"

        if counts["prose"]:
            notes.append(
                "Caption files whose lines were taken for one text: "
                f"{with_example('prose', 'such as that of')}. "
                "data.caption_per_line=true makes a caption of each line."
            )
        if counts["copies"] and config.eval_source is None:
            notes.append(
                "Images that look like copies of others, and lie on the same side of the split: "
                f"{counts['copies']:,}. curate.near_duplicates=true drops copies."
            )
        if counts["uncaptioned"]:
            notes.append(
                f"Images that have no caption yet: {with_example('uncaptioned', 'such as')}."
            )
        # Photographs of up to 16:9 bear cropping, but a long subject is left unrecognisable.
        if counts["long"] and resized and config.fit != "pad":
            buckets = "data.fit=bucket keeps more, and " if config.fit == "crop" else ""
            notes.append(
                f"Images that lose half or more to cropping: {counts['long']:,}. "
                f"{buckets}data.fit=pad keeps it all."
            )
        return notes


def too_many_rejects(ledger: Ledger, num_read: int | None = None) -> str | None:
    """Say why the stage must fail, if it must. Before decoding, this counts the scan's rejects.

    `num_read` is the number of the source's rows, where the ledger holds only some of them.
    """
    limit = ledger.config.max_reject_rate
    reasons = _count_reasons(ledger)
    num_read = num_read or ledger.scalar("SELECT count(*) FROM rows")
    num_rejected = sum(reasons.values())
    if not num_read:
        return f"The data source has no rows, read as {' and '.join(ledger.formats)}. Add some."
    if num_rejected == num_read:
        lines = [f"No sample is usable: all {num_read:,} were rejected."]
    elif num_rejected > limit * num_read:
        lines = [
            f"{num_rejected:,} of {num_read:,} rows were rejected, which is over "
            f"data.max_reject_rate={limit}. Mend them, or raise it."
        ]
    else:
        return None
    lines += ["  {}: {}: {}".format(*reject) for reject in _example_rejects(ledger, reasons)]
    if reasons.keys() & {"no caption", "no image"}:
        lines.append("Name fields with data.image_column, caption_column or caption_template.")
    lines += [f"Passed over: {each}" for each in ledger.passed_over]
    return "\n".join([*lines, *ledger.notes, "`tessera check` lists every reject."])


def _count_reasons(ledger: Ledger) -> dict[str, int]:
    query = "SELECT reason, count(*) FROM rejects WHERE reason NOT NULL GROUP BY 1 ORDER BY 2 DESC"
    return dict(ledger.db.execute(query))


def _example_rejects(ledger: Ledger, reasons: dict[str, int]) -> list[list[str]]:
    """List the place, the reason and the detail of the first few rejects for each reason."""
    query = "SELECT place, reason, detail FROM rejects WHERE reason = ? ORDER BY number LIMIT ?"
    return [
        list(row) for reason in reasons for row in ledger.db.execute(query, [reason, NUM_EXAMPLES])
    ]


def _spread(histogram: dict[str, int]) -> list[int]:
    """Give the least value, the median and the greatest."""
    values = sorted(map(int, histogram))
    running_totals = list(itertools.accumulate(histogram[str(value)] for value in values))
    median = values[bisect.bisect_left(running_totals, running_totals[-1] / 2)]
    return [values[0], median, values[-1]]
