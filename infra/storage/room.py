"""Stopping before work that would fill the disk."""

import shutil
from pathlib import Path

from infra import storage
from infra.errors import UserError

_SPARE_BYTES = 2**28  # For the checkpoints and the databases.


def free_bytes(folder: Path) -> int:
    """Return the room on the disk of a folder, which need not exist yet."""
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    return shutil.disk_usage(existing).free


def check_room(root: str, num_bytes: int, what: str, remedy: str) -> None:
    """Raise if a local folder has no room for `what`, a plural. A bucket always has."""
    if not storage.is_local(root):
        return
    free = free_bytes(Path(root))
    if num_bytes + min(num_bytes, _SPARE_BYTES) > free:
        raise UserError(
            f"{what} would take about {num_bytes / 1e9:,.2f} GB, and the disk of {root} has "
            f"{free / 1e9:,.2f} GB free. {remedy}, or set `storage` to a larger disk or a bucket."
        )
