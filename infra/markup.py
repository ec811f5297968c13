"""Keeping a caption, a path or a name from being taken for Markdown."""

import re

from infra.progress import without_control_codes


def text(words: str) -> str:
    """Return prose that may quote a name or a caption, with nothing in it taken for markup."""
    markup = r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|^[#+=-]|:(?=//)|(?<=www)\.|(?<=\w)@(?=[\w-]+\.\w)"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", one_line(words))


def one_line(words: str) -> str:
    return " ".join(without_control_codes(words).split())
