"""The lines that tell a person what `gc` or `verify` has found."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from tasks.data.check.report import one_line


def summary(result: Mapping[str, Any]) -> list[str]:
    verb = "Removed" if result["removed"] else "Would remove"
    return [
        *(f"{decimal(size):>10}  {one_line(path)}" for path, size in result["garbage"].items()),
        *result["notes"],
        f"{verb} {decimal(result['bytes'])} from {result['storage']}, leaving "
        f"{decimal(result['bytes_kept'])}.",
    ]


def verification_summary(result: Mapping[str, Any], repaired: bool) -> list[str]:
    lines = [
        f"{each['url']} {each['problem']}" + (f": {each['outcome']}." if repaired else ".")
        for each in result["damaged"]
    ]
    count = len(result["damaged"])
    lines += result["notes"]
    lines.append(
        f"Checked {result['files']:,} files ({decimal(result['bytes'])}) in {result['storage']} "
        f"and its registered models. Damaged: {count or 'none'}."
    )
    if count and not repaired:
        lines.append("Add --repair to mend them.")
    elif not result["intact"]:
        lines.append(
            "What is lost has no intact copy. Repeat the run that made it. If no registered "
            "version needs it, `tessera gc` removes it."
        )
    elif count:
        lines.append("No damage remains.")
    return lines
