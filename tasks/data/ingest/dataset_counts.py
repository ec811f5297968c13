"""Counts of a dataset that add up, so that a change is counted without counting the rest again."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tasks.data.ingest.ledger import Ledger
from tasks.data.ingest.rejects import count_reasons, example_rejects

DIGESTS = ("pixels", "captions")
_COUNTS = ("num_train", "num_eval", "pictures", "duplicates", "overlap", "read", "captions_cut")
_SPREADS = ("width", "height", "caption_length", "captions_per_sample")
_NUM_EXAMPLES = 3


@dataclass(frozen=True)
class Summary:
    """`read` and `kept` count rows. Rows that name the same image are one sample."""

    counts: dict[str, int]
    details: dict[str, Any]


@dataclass(frozen=True)
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    """Those of `DIGESTS` are sums of hashes. A name such as "width 640" is one of a group."""
    examples: dict[str, list[Any]] = field(default_factory=dict)

    def add_sample(self, width: int, height: int, captions: Sequence[str]) -> None:
        self.counts[f"width {width}"] += 1
        self.counts[f"height {height}"] += 1
        self.counts[f"captions_per_sample {len(captions)}"] += 1
        for text in captions:
            self.counts[f"caption_length {len(text)}"] += 1

    def replacing(self, before: "Tally", after: "Tally") -> "Tally":
        """This one, with the rows of some images exchanged. Both must have all rows of those."""
        examples = {
            name: [*after.examples[name], *(e for e in own if e not in before.examples[name])]
            for name, own in self.examples.items()
        }
        few = {name: each[:_NUM_EXAMPLES] for name, each in examples.items()}
        return Tally(self.counts + after.counts - before.counts, few)

    def group(self, name: str) -> dict[str, int]:
        pairs = ((key.partition(" "), count) for key, count in self.counts.items())
        return {member: count for (first, _, member), count in pairs if first == name and member}

    def summary(self, ledger: Ledger, resized: bool = True) -> Summary:
        """`ledger` must hold every reject. Unless `resized`, files are taken as they are."""
        reasons = count_reasons(ledger)
        counts = {name: self.counts[name] for name in _COUNTS} | {"rejected": sum(reasons.values())}
        counts["kept"] = counts["read"] - counts["rejected"]
        details = {
            "formats": ledger.formats,
            "notes": [*ledger.notes, *self._notes(ledger, resized)],
            "by_source": self._by_source(ledger),
            "captions_from": ledger.captions_from,
            "split_files": self.counts["split_files"],
            "captions": next(iter(self.examples["captions"]), []),
            "reasons": reasons,
            "rejects": [[e.where, e.reason, e.detail] for e in example_rejects(ledger, reasons)],
            "duplicates": self.examples["duplicates"],
            "spreads": {name: _spread(each) for name in _SPREADS if (each := self.group(name))},
        }
        return Summary(counts, details)

    def _by_source(self, ledger: Ledger) -> list[dict[str, Any]]:
        query = "SELECT source, count(*) FROM rejects WHERE reason NOT NULL GROUP BY 1"
        rejected = Counter(dict(ledger.db.execute(query)))
        found = []
        for number, source in enumerate(ledger.sources):
            read = self.counts[f"source {number}"]
            lost = rejected[number]
            found.append({"name": source.name, "read": read, "kept": read - lost, "rejected": lost})
        return found

    def _notes(self, ledger: Ledger, resized: bool) -> list[str]:
        config = ledger.config
        notes = []

        def counted(name: str, words: str) -> str:
            examples = (f", such as {words}{each}" for each in self.examples[name][:1])
            return f"{self.counts[name]:,}{''.join(examples)}"

        if self.counts["prose"] and config.caption_per_line is None:
            notes.append(
                "Caption files that were split into lines and look like one text: "
                f"{counted('prose', 'that of ')}. data.caption_per_line=false keeps each whole."
            )
        if self.counts["copies"] and config.eval_source is None:
            notes.append(
                "Images that look like copies of others, and lie on the same side of the split: "
                f"{self.counts['copies']:,}. curate.near_duplicates=true drops copies."
            )
        if self.counts["uncaptioned"]:
            notes.append(f"Images that have no caption yet: {counted('uncaptioned', '')}.")
        # Photographs of up to 16:9 bear cropping, but a long subject is left unrecognisable.
        if (long := self.counts["long"]) and resized and config.fit == "crop":
            notes.append(
                f"Images that lose half or more to cropping: {long:,}. data.fit=pad keeps it all."
            )
        return notes


def _spread(group: dict[str, int]) -> list[int]:
    """The least value, the median and the greatest."""
    values = sorted(map(int, group))
    half = sum(group.values()) / 2
    below = itertools.accumulate(group[str(value)] for value in values)
    return [values[0], next(v for v, n in zip(values, below, strict=True) if n >= half), values[-1]]
