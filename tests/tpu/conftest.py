import json
import uuid

import pytest

from infra import storage, tracking
from tests.buckets import empty_bucket
from tests.flows.conftest import images  # noqa: F401
from tests.flows.support import survivors
from tests.tpu.cloud import Cloud
from tests.tpu.support import TIMING, Bench, settings_of


@pytest.fixture(scope="package")
def bucket():
    with empty_bucket("gs") as url:
        settings_of(url).update(location="US-WEST4", softDeletePolicy={})
        yield url


@pytest.fixture
def cloud(bucket, tmp_path, monkeypatch):
    """Whatever a test does, it must leave no slice and no process."""
    cloud = Cloud(tmp_path / "machines")
    mark = f"MARK_{uuid.uuid4().hex}"
    monkeypatch.setenv("TESSERA_TPU_EMULATOR", cloud.url)
    monkeypatch.setenv("TESSERA_TPU_TIMING", json.dumps(TIMING))
    monkeypatch.setenv(mark, "1")
    yield cloud
    left = list(cloud.resources)
    cloud.close()
    assert (left, survivors(mark)) == ([], [])


@pytest.fixture(scope="package")
def shards(bucket, images):  # noqa: F811
    from infra.runtime.mapping import map_here
    from tasks.data.config import DataConfig
    from tasks.data.ingest.sharding import shard_dataset
    from tasks.data.shards import ShardSet

    config = DataConfig(str(images), image_size=16, eval_fraction=0.2, shard_size=20)
    return ShardSet(shard_dataset(config, storage.join(bucket, "data"), mapper=map_here)[0])


@pytest.fixture
def bench(cloud, bucket):
    # What a user typed reaches the startup script through the storage's name.
    root = f"{bucket}/it's $(touch hacked) {uuid.uuid4().hex[:8]}"
    with tracking.open_run("tpu", uuid.uuid4().hex, {}) as run:
        yield Bench(root, cloud, run)
