"""Markdown in which a caption, a path or a name stays text."""

import re
from collections.abc import Iterable, Sequence


def code(text: str, in_table: bool = False) -> str:
    """A code span, on one line, that nothing in the text can end."""
    text = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    text = f" {text} " if "`" in text or not text else text
    return fence + (re.sub(r"\\*\|", r"\\|", text) if in_table else text) + fence


def text(words: str) -> str:
    """Return prose that may quote a name or a caption, with nothing in it taken for markup."""
    words = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", words).split())
    markup = r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|^[#+=-]|:(?=//)|(?<=www)\.|(?<=\w)@(?=[\w-]+\.\w)"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", words)


def code_block(lines: Iterable[str]) -> str:
    """Return an indented block, which not even a line end inside one of the lines can leave."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) * bool(
        lines
    )


def section(heading: str, *paragraphs: str | None) -> str:
    """Empty if every paragraph is."""
    return join(f"## {heading}", *paragraphs) if any(paragraphs) else ""


def join(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))
