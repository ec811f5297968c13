"""The pages of the manual that are made from the code, so that they cannot drift from it."""

from pathlib import Path

from flows.reference.commands import commands_page
from flows.reference.settings import settings_page


def generated_pages(docs: Path) -> dict[Path, str]:
    """Return the text of each generated page, by its place in the folder `docs`."""
    folder = docs / "reference"
    return {folder / "commands.md": commands_page(), folder / "settings.md": settings_page(docs)}
