"""What a collection found, for a person."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal


def summary(result: Mapping[str, Any]) -> list[str]:
    verb = "Removed" if result["removed"] else "Would remove"
    return [
        *(f"{decimal(size):>10}  {path}" for path, size in result["garbage"].items()),
        *result["notes"],
        f"{verb} {decimal(result['bytes'])} from {result['storage']}, leaving "
        f"{decimal(result['bytes_kept'])}.",
    ]
