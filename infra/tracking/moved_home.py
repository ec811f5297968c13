"""Rewriting the absolute paths in the embedded MLflow database after its home was moved."""

import contextlib
import os
import sqlite3
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("model_version_tags", "value"),
)


def follow_home(file: Path) -> None:
    """Make the paths that lead into the database's former home lead to where it is now.

    The default experiment, which is made with the database, tells where the home used to be.
    """
    home = file.parent
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as database, database:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        (location,) = database.execute(query).fetchone() or ("",)
        old_uri = location.removesuffix("/artifacts/0")
        if old_uri == location or not old_uri.startswith("file:"):  # Tessera did not make it.
            return
        old_home = url2pathname(urlsplit(old_uri).path)
        if os.path.realpath(old_home) == os.path.realpath(home):
            return
        for table, column in _PATH_COLUMNS:
            for before, after in ((old_uri, home.as_uri()), (old_home, home)):
                database.execute(
                    f"UPDATE {table} SET {column} = :after || substr({column}, length(:before) + 1)"
                    f" WHERE substr({column}, 1, length(:before)) = :before",
                    {"before": f"{before}/", "after": f"{after}/"},
                )
