"""The password that every server of Tessera's asks for.

This file is copied into registered models, so it needs only the standard library.
"""

import contextlib
import errno
import functools
import os
import secrets
import tempfile
from pathlib import Path
from typing import IO

from ..errors import UserError, naming_a_full_disk
from ..home import close_to_others, private_home

USER = "tessera"
VARIABLE = "TESSERA_PASSWORD"
TOKEN_VARIABLE = "TESSERA_LOGIN_TOKEN"
"""Hands a server the token of its login link. Other users could read it in its arguments."""
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


def password() -> str:
    """Return `TESSERA_PASSWORD`, or else the home's own password, which is made on first use."""
    if given := os.environ.get(VARIABLE):
        return given
    file = _file()
    try:
        with naming_a_full_disk():
            if not file.exists():
                _create(file)
        close_to_others(file)
        stored = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"The password cannot be kept in {file}: {error}\n"
            f"Set TESSERA_HOME to a folder that you can write to, or set {VARIABLE}."
        ) from error
    if not stored:
        raise UserError(f"{file} is empty. Delete it, and Tessera will make a new password.")
    return stored


def credentials() -> str:
    """Return the user and the password, joined as in HTTP's basic authentication."""
    return f"{USER}:{password()}"


def whereabouts() -> str:
    """Name the variable or the file that holds the password, for messages."""
    return VARIABLE if os.environ.get(VARIABLE) else str(_file())


def _file() -> Path:
    return private_home() / "password"


def _create(file: Path) -> None:
    """Store a new password. If several processes try at once, the first one's is kept."""
    content = f"{secrets.token_hex(24)}\n".encode()
    with (
        contextlib.suppress(FileExistsError),
        tempfile.NamedTemporaryFile(dir=file.parent, prefix=".password-") as draft,  # Mode 600.
    ):
        _write(draft, content)
        try:
            # A link appears with its whole content, and unlike a rename it replaces nothing.
            os.link(draft.name, file)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            with open(file, "xb", opener=functools.partial(os.open, mode=0o600)) as stream:
                _write(stream, content)


def _write(stream: IO[bytes], content: bytes) -> None:
    stream.write(content)
    stream.flush()
    os.fsync(stream.fileno())
