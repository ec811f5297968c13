"""Markdown in which a caption, a path or a name stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from infra.markup import one_line, text
from tasks.metrics import METRICS, format_metric, worth_showing

__all__ = ["text"]


def code(words: str, in_table: bool = False) -> str:
    """Return a code span, on one line, that nothing in the text can end."""
    words = one_line(words)
    longest_run = max(map(len, re.findall("`+", words)), default=0)
    fence = "`" * (longest_run + 1)
    if longest_run or not words:
        words = f" {words} "
    if in_table:  # There, a bar ends the cell even inside a code span.
        words = re.sub(r"\\*\|", r"\\|", words)
    return fence + words + fence


def code_block(lines: Iterable[str]) -> str:
    """Return an indented block, which not even a line end inside one of the lines can leave."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or nothing if there are no rows."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if not lines:
        return ""
    rule = "|---" * len(header) + "|"
    return "\n".join([f"| {' | '.join(header)} |", rule, *lines])


def metrics_table(metrics: Mapping[str, float]) -> str:
    rows = [
        (label, format_metric(metrics[key]), meaning)
        for key, (label, meaning) in METRICS.items()
        if key in worth_showing(metrics)
    ]
    return table(["Metric", "Value", "Meaning"], rows)


def section(heading: str, *paragraphs: str | None) -> str:
    """Return the paragraphs under a heading, or nothing if they are all empty."""
    return join(f"## {heading}", *paragraphs) if any(paragraphs) else ""


def join(*paragraphs: str | None) -> str:
    """Join the paragraphs that are not empty."""
    return "\n\n".join(filter(None, paragraphs))
