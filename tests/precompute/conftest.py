import pytest

from tasks.jobs import encoder_workers
from tests.precompute.support import save_tiny_clip
from tests.support import hub_model


@pytest.fixture(scope="session")
def t5():
    return str(hub_model("google-t5/t5-small"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return save_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def without_ray(monkeypatch):
    """Run the real workers in this process. Lists the parts done; `limit` of them are allowed."""

    class Done(list):
        limit = None

    done = Done()

    def map_shards(make_worker, items, **options):
        worker = None
        for item in items:
            if len(done) == done.limit:
                raise KeyboardInterrupt
            worker = worker or make_worker()
            done.append(item.number)
            yield worker(item)

    monkeypatch.setattr(encoder_workers, "map_shards", map_shards)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    return done
