"""The folder `TESSERA_HOME`, which is closed to the machine's other users.

This file is copied into registered models, so it needs only the standard library.
"""

import contextlib
import os
import stat
from pathlib import Path

from .errors import UserError

_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH


def home() -> Path:
    """Return the folder for the databases, the password, the caches and the default storage.

    It is made here, with mode 700, so that no caller can make it with a wider one by accident.
    """
    folder = Path(os.environ.get("TESSERA_HOME") or "~/.tessera").expanduser().absolute()
    # Reading needs no home. Whatever has to write there reports the failure in its own terms.
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        close_to_others(folder)
    return folder


def close_to_others(path: Path) -> None:
    """Take away the group's and everyone else's access to a file or a folder of this user's."""
    status = path.stat()
    if status.st_mode & 0o077 and _is_ours(status):
        path.chmod(stat.S_IMODE(status.st_mode) & ~0o077)


def private_home() -> Path:
    """Return the home, unless other users could put a password of their own into it."""
    folder = home()
    with contextlib.suppress(OSError):
        status = folder.stat()
        if status.st_mode & _OTHERS_MAY_WRITE and not _is_ours(status):
            raise UserError(
                f"TESSERA_HOME is {folder}, which is shared with other users, so it cannot keep "
                f"a password. Set it to a folder of your own, such as {folder / 'tessera'}."
            )
    return folder


def _is_ours(status: os.stat_result) -> bool:
    # The sticky bit marks a folder for everyone, such as /tmp, which even root must not close.
    if status.st_mode & stat.S_ISVTX:
        return False
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
