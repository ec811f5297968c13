"""The report on a dataset: Markdown for a run's page, and plain text for a terminal."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from infra.storage.manifest import Manifest

_MAX_SOURCES = 50
_GROUPS_SHOWN = 20
_COPIES_SHOWN = 5
_SPREADS = {
    "width": "Width in pixels",
    "height": "Height in pixels",
    "caption_length": "Caption length",
    "captions_per_sample": "Captions per sample",
}


def data_report(manifest: Manifest) -> str:
    """Describe the shard stage's output in Markdown, in which names and captions stay text."""
    details = manifest.details
    lines = ["## Data", "", "| | |", "|---|---|"]
    lines += [f"| {name} | {escape(value)} |" for name, value in _facts(manifest.metrics, details)]
    if details["notes"]:
        lines += ["", *(f"- {escape(note)}" for note in details["notes"])]
    if details["rejects"]:
        lines += ["", "| Rejected | Reason | Detail |", "|---|---|---|"]
        lines += ["| " + " | ".join(map(escape, row)) + " |" for row in details["rejects"]]
        lines += ["", f"Every reject is in {escape(manifest.files['rejects'].url)}"]
    return "\n".join(lines) + "\n"


def plain_report(counts: Mapping[str, float], details: Mapping[str, Any]) -> str:
    """Describe a dataset for a terminal."""
    return aligned(list(_facts(counts, details)), details["notes"])


def copy_lines(groups: Iterator[list[str]]) -> Iterator[str]:
    """Name the images in the first few groups of copies, and say how many groups are left."""
    for group in itertools.islice(groups, _GROUPS_SHOWN):
        num_hidden = len(group) - _COPIES_SHOWN
        more = f", and {num_hidden:,} more" if num_hidden > 0 else ""
        yield one_line(f"Copies: {' = '.join(group[:_COPIES_SHOWN])}{more}")
    if num_left := sum(1 for _ in groups):
        yield f"Groups of copies that are not shown: {num_left:,}. --json lists them all."


def aligned(facts: Sequence[tuple[str, str]], notes: Iterable[str]) -> str:
    """Lay out named facts in two columns, with some notes below them."""
    width = max(len(name) for name, _ in facts)
    lines = [f"{name:<{width}}  {value}" for name, value in facts]
    return "\n".join(map(one_line, [*lines, *(f"Note: {note}" for note in notes)]))


def counted(reasons: Iterable[tuple[str, int]]) -> str:
    """Put counts into words, as in "3 missing, 1 truncated"."""
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons)


def sources_shown(details: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Pick the sources to list. A single one is left out, as it would only repeat the totals."""
    sources = details.get("by_source", [])
    return sources[:_MAX_SOURCES] if len(sources) > 1 else []


def one_line(text: str) -> str:
    """Blank out line ends and the codes that steer a terminal, which a file's name can hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _facts(counts: Mapping[str, float], details: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the report's lines, each as a name and a value. Format 1 lacks some details."""
    reasons = counted(details["reasons"].items())
    yield "Format", ", ".join(details["formats"])
    if details.get("captions_from"):
        yield "Captions from", ", ".join(details["captions_from"])
    for each in details.get("passed_over", []):
        yield "Passed over", each
    yield "Read", f"{counts['read']:,}"
    yield "Kept", f"{counts['kept']:,}"
    yield "Rejected", f"{counts['rejected']:,}" + (f" ({reasons})" if reasons else "")
    if "dropped" in counts:
        yield "Dropped", f"{counts['dropped']:,}"
    for each in sources_shown(details):
        yield "Source", "{name}: {read:,} read, {kept:,} kept, {rejected:,} rejected".format(**each)
    yield "Samples", f"{counts['num_train']:,} to train on, {counts['num_eval']:,} held out"
    if "duplicates" in details:
        example = "".join(f" (such as {' = '.join(same)})" for same in details["duplicates"][:1])
        yield "Identical images", f"{counts['duplicates']:,}{example}"
    yield "In both splits", f"{counts['overlap']:,}"
    if captions := details.get("captions"):
        shown = (each if len(each) <= 60 else f"{each[:57]}..." for each in captions)
        yield "A sample's captions", ", ".join(f'"{each}"' for each in shown)
    if details.get("split_files"):
        yield "Files split into lines", f"{details['split_files']:,}"
    yield "Captions cut", f"{counts['captions_cut']:,}"
    for name, label in _SPREADS.items():
        if name in details["spreads"]:
            least, median, most = details["spreads"][name]
            spread = f"{least:,} to {most:,}, median {median:,}" if least < most else f"{most:,}"
            yield label, spread
    if fitting := details.get("fitting"):
        if "fitted_to" in details:  # Only a check, which may have chosen the size, says this.
            yield "Fitted to", details["fitted_to"]
        for bucket, count in fitting["buckets"]:
            yield "Bucket", f"{bucket} px: {count:,}"
        yield "Cropped", f"{fitting['cropped']:.1%} of the average image"
        yield "Images enlarged", f"{fitting['enlarged']:,}"


def escape(text: str) -> str:
    """Write as an entity whatever a dialect of Markdown or HTML could take for markup or a link."""
    special = r"[\\`*_\[\]<>&|~#!$@]|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", one_line(text)[:500])
