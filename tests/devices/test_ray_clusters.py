"""A cluster that has no GPU yet, that has another version of Ray, or whose driver is too old."""

import pytest

from infra.errors import UserError
from infra.runtime import ray_runtime
from tasks.jobs.host.failures import exit_status_for


def test_another_version_of_ray_is_named(monkeypatch):
    import ray
    from ray._private.utils import check_version_info

    cluster = {"ray_version": "2.1.0", "python_version": "3.9.1"}
    monkeypatch.setattr(ray, "init", lambda *_, **__: check_version_info(cluster, "node"))
    with pytest.raises(UserError, match=r"(?s)Ray: 2\.1\.0.*same versions of Ray and Python"):
        ray_runtime._connect(ray, "127.0.0.1:6379")


def test_an_old_driver_is_named_and_not_tried_again():
    error = RuntimeError(
        "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU "
        "driver by downloading and installing a new version"
    )
    status = exit_status_for(error, 0, 2)
    assert status.outcome == "refused"
    assert "(found version 11040). Update that machine's driver" in status.message
