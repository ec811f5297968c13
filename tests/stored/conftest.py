import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from infra import tracking
from infra.storage import folders
from tests.stored.make_home import place_of

_ARCHIVE = Path(__file__).with_name("format-1-home.tar.xz")


@pytest.fixture(scope="module")
def unpacked():
    """A workspace of format 1, in the place where it was made and as it was left."""
    from mlflow.store.model_registry import sqlalchemy_store as model_store
    from mlflow.store.tracking import sqlalchemy_store as run_store

    place = place_of("format-1-home")
    with FileLock(f"{place}.lock"):
        shutil.rmtree(place, ignore_errors=True)
        shutil.unpack_archive(_ARCHIVE, place, filter="data")
        yield place
        # MLflow keeps its connections, which would lead the next module to the deleted database.
        for store in (run_store, model_store):
            for engine in store.SqlAlchemyStore._engine_map.values():
                engine.dispose()
        shutil.rmtree(place)
        tracking._client.cache_clear()


@pytest.fixture
def released(unpacked, monkeypatch):
    """That workspace as this test's home. The module's other tests keep their own."""
    ctimes, describe = json.loads((unpacked / "ctimes.json").read_text()), folders._local_entry

    def as_it_was(path, stat, is_folder):
        values = {name: getattr(stat, name) for name in dir(stat) if name.startswith("st_")}
        values["st_ctime_ns"] = ctimes.get(Path(path).name, stat.st_ctime_ns)
        return describe(path, SimpleNamespace(**values), is_folder)

    monkeypatch.setattr(folders, "_local_entry", as_it_was)
    monkeypatch.setenv("TESSERA_HOME", str(unpacked / "home"))
    return unpacked
