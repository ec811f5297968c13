import functools
import gc

import pytest

from tasks.inference.serving import following
from tests.serving.support import write_model


@pytest.fixture(scope="session")
def bundle_folder(tmp_path_factory):
    @functools.cache
    def write(kind="transformer", seed=0):
        return write_model(tmp_path_factory.mktemp("served") / kind, kind, seed)

    return write


@pytest.fixture(autouse=True)
def frozen_libraries():
    """As in the command. The server collects garbage at each load, which would take a second."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def quickly(monkeypatch):
    """Has a server in this process look at its alias often."""
    monkeypatch.setattr(following, "SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(following, "SECONDS_BEFORE_RETRY", 0.1)
