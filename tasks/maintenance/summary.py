"""The lines that tell a person what `gc` or `verify` has found."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from tasks.data.check.report import one_line


def summary(result: Mapping[str, Any]) -> list[str]:
    verb = "Removed" if result["removed"] else "Would remove"
    lines = [
        *(f"{decimal(size):>10}  {one_line(path)}" for path, size in result["garbage"].items()),
        *(f"{'version':>10}  {uri}" for uri in result["versions"]),
        *result["notes"],
    ]
    count = len(result["versions"])
    versions = f"{count:,} version{'s' * (count > 1)}, " if count else ""
    of_mlflow = f"{decimal(result['mlflow_bytes'])} of MLflow's files for deleted versions, and "
    lines.append(
        f"{verb} {versions}{of_mlflow if result['mlflow_models'] else ''}"
        f"{decimal(result['bytes'])} from {result['storage']}, leaving "
        f"{decimal(result['bytes_kept'])}."
    )
    return lines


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
