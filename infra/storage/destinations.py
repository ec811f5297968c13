"""Finding out that a place cannot be written to, before the work whose results would go there."""

import os
import re
import tempfile
from pathlib import Path

from infra import storage
from infra.errors import UserError, why_unusable

_ADVICE = "Choose another place."
_URL_AS_A_PATH = re.compile(r"([a-z][a-z0-9+]+):/")  # A `Path` drops the second slash.


def check_destination(place: str | Path, is_file: bool = False, advice: str = _ADVICE) -> None:
    """Raise a `UserError` that says why a folder, or a file, cannot be written. Leave nothing.

    A `Path` must be local, and a string may be any URL.
    """
    if isinstance(place, Path) and (url := _URL_AS_A_PATH.match(str(place))):
        raise UserError(
            f"Cannot write to {str(place).replace(':/', '://', 1)}: this takes a path on this "
            f"machine, and not {url[1]}://. {advice}"
        )
    if not storage.is_local(str(place)):
        if str(place).startswith(("http://", "https://")):
            raise UserError(f"Cannot write to {place}: a web address can only be read. {advice}")
        storage.check_writable(str(place), advice)
    elif problem := _problem_with(Path(storage.absolute(str(place))), is_file):
        raise UserError(f"Cannot write to {place}: {problem}. {advice}")


def _problem_with(path: Path, is_file: bool) -> str | None:
    folder = path.parent if is_file else path
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        if not nearest.exists():
            return f"{nearest} is a link that leads nowhere"
        if not nearest.is_dir():
            return f"the file {nearest} is in the way"
        if is_file and path.is_dir():
            return "it is a folder, and this takes the name of a file"
        # Only trying tells, since a mount or an access list may overrule the mode.
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=nearest) as probe:
            Path(probe, path.relative_to(nearest)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return f"{why_unusable(error)} in {nearest}"
    return None
