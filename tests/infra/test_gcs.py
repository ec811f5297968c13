"""The class that gcsfs gives real buckets, and the other names of a bucket's scheme."""

import pytest
from fsspec.registry import _registry

from infra import storage, tracking
from tests.buckets import gs  # noqa: F401


def test_storage_works_through_the_class_that_real_buckets_get(gs, monkeypatch, tmp_path):  # noqa: F811
    """The other tests switch it off, as importing it would slow every process that they start."""
    extended = pytest.importorskip("gcsfs.extended_gcsfs").ExtendedGcsFileSystem
    if not hasattr(extended, "_serves_control_api"):
        pytest.skip("needs a gcsfs that asks an emulator nothing over gRPC")
    monkeypatch.setitem(_registry, "gs", extended)
    assert isinstance(storage.filesystem(gs)[0], extended)
    storage.check_writable(gs, "")
    storage.write_bytes(f"{gs}/a/b/one", b"0123456789")
    assert storage.read_bytes(f"{gs}/a/b/one", 2, 5) == b"234"
    storage.copy(f"{gs}/a/b/one", f"{gs}/a/two")
    storage.download(f"{gs}/a/two", tmp_path / "two")
    assert (tmp_path / "two").read_bytes() == b"0123456789"
    assert storage.list_names(f"{gs}/a") == ["b", "two"]
    assert storage.find(f"{gs}/a")["b/one"]["size"] == 10
    storage.remove(f"{gs}/a")
    assert storage.read_if_there(f"{gs}/a/two") is None and not storage.exists(f"{gs}/a")


@pytest.mark.parametrize(("scheme", "known"), [("gcs", "gs"), ("s3a", "s3")])
def test_mlflow_is_given_the_scheme_that_it_knows(scheme, known):
    with tracking.open_run(f"in-{scheme}", "key", {}, f"{scheme}://bucket/files") as run:
        location = tracking.client().get_run(run.id).info.artifact_uri
    assert location.startswith(f"{known}://bucket/files/in-{scheme}/")
