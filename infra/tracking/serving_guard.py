"""Adds the code that makes a served model ask for the password to MLflow models, new and old.

A registered version carries its own copy of the serving code. In an old version the `__init__.py`
of that package is empty, so the guard can be added there without changing the code that draws, or
the weights.
"""

import contextlib
import functools
import posixpath
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from infra import storage
from infra.storage.manifest import digest
from infra.tracking.paging import all_versions

if TYPE_CHECKING:
    from mlflow import MlflowClient

PACKAGE_PREFIX = "tessera_"
_INIT = "__init__.py"
_COPIED = (
    _INIT,
    "errors.py",
    "home.py",
    f"services/{_INIT}",
    "services/guard.py",
    "services/secret.py",
    "services/served_model.py",
)
_START = "from .access.services.served_model import guard_the_server\n\nguard_the_server()\n"


@functools.cache
def guard_files() -> dict[str, str]:
    """Return the guard's source files by their paths in a model's package.

    `__init__.py` comes last, so that a package is whole at every step of writing them.
    """
    infra = Path(__file__).parents[1]
    files = {f"access/{name}": (infra / name).read_text("utf-8") for name in _COPIED}
    return files | {_INIT: _START}


def guard_old_versions(
    client: "MlflowClient", warn: Callable[[str], None], remote_names: Collection[str] = ()
) -> None:
    """Add the guard to each version that lacks it, and warn of those that cannot be changed.

    Of the versions in a bucket or on an MLflow server, only those of the models in `remote_names`
    are changed, since a shared registry also holds other people's.
    """
    for version in all_versions(client, "tags.`tessera.key` LIKE '%'"):
        try:
            if version.source.startswith(("/", "file:")):
                _add_guard(version.source, client.tracking_uri)
            elif version.name in remote_names:
                # Looking takes two requests, so this home looks at each version only once.
                name = digest([client.tracking_uri, version.source])
                marker = storage.home() / "cache" / "guarded" / name
                if not marker.exists():
                    _add_guard(version.source, client.tracking_uri)
                    with contextlib.suppress(OSError):
                        storage.write_bytes(str(marker), b"")
        except Exception as error:  # Each kind of artifact store has errors of its own.
            warn(
                f"models:/{version.name}/{version.version} may be served without a password, "
                f"because its code could not be brought up to date: {error}"
            )


def _add_guard(source: str, tracking_uri: str) -> None:
    """Write the guard into the model at `source`, if its `__init__.py` is still empty."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    store = get_artifact_repository(source, tracking_uri=tracking_uri)
    for package in store.list_artifacts("code"):
        if not package.path.startswith(f"code/{PACKAGE_PREFIX}"):
            continue
        sizes = {each.path: each.file_size for each in store.list_artifacts(package.path)}
        if sizes.get(f"{package.path}/{_INIT}"):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in guard_files().items():
                folder, base = posixpath.split(f"{package.path}/{name}")
                file = Path(scratch, base)
                file.write_text(text, "utf-8")
                store.log_artifact(str(file), folder)
