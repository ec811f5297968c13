"""The password that every server of Tessera's asks for.

This file is copied into registered models, so it needs only the standard library.
"""

import errno
import os
import secrets
import tempfile
from pathlib import Path

from ..errors import UserError, naming_a_full_disk
from ..home import close_to_others, private_home

USER = "tessera"
VARIABLE = "TESSERA_PASSWORD"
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
    descriptor, name = tempfile.mkstemp(dir=file.parent, prefix=".password-")  # Its mode is 600.
    try:
        _write(descriptor, content)
        # A link appears with its whole content, and unlike a rename it replaces nothing.
        try:
            os.link(name, file)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            _write(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), content)
    except FileExistsError:
        pass
    finally:
        Path(name).unlink()


def _write(descriptor: int, content: bytes) -> None:
    with os.fdopen(descriptor, "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(descriptor)
