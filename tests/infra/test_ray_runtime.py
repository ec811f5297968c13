import importlib
import inspect
import os
import signal
from pathlib import Path

import pytest

from infra.errors import InterruptedRunError, StorageError, UserError
from infra.ray_runtime import map_shards, ray_session
from models.config import ModelError


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """One Ray for the module, started beside a user's own `models.py`."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "models.py").write_text("raise SystemExit('the wrong models')")
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with ray_session() as ray:
            assert signal.getsignal(signal.SIGTERM) is handler
            yield ray


def test_no_items_start_no_ray(capsys):
    assert list(map_shards(lambda: str, [])) == []
    assert "Ray" not in capsys.readouterr().err


def test_results_keep_their_order_and_survive_a_dead_actor(ray, tmp_path):
    def work(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number * number

    assert list(map_shards(lambda: work, range(9))) == [n * n for n in range(9)]
    assert (tmp_path / "died").exists()


def test_workers_have_our_packages_and_the_real_home(ray):
    def work(_):
        import models

        return Path(models.__file__).name, Path.home()

    assert list(map_shards(lambda: work, [0])) == [("__init__.py", Path.home())]


@pytest.mark.parametrize("kind", [UserError, ModelError, StorageError])
def test_an_error_arrives_as_itself(ray, kind):
    def make_worker():
        raise kind("no such model")

    with pytest.raises(kind) as caught:
        list(map_shards(make_worker, [0]))
    assert str(caught.value) == "no such model"


def test_a_late_start_is_named(monkeypatch):
    def give_up(*_, **__):
        raise Exception(words)

    words = "The current node timed out during startup."
    assert words in inspect.getsource(importlib.import_module("ray._private.node"))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", give_up)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with pytest.raises(InterruptedRunError, match="very busy machine"), ray_session():
        pass
