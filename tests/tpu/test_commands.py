"""`tessera run`, `plan` and `tpu` with slices."""

import io
import json
import subprocess
import tarfile
import time
import uuid
from importlib import metadata
from pathlib import Path

import pytest
from google.cloud import tpu_v2

from flows.config import load_config
from flows.planning.preflight import check
from infra.errors import UserError
from infra.tpu import payload
from infra.tpu.api import TpuApi
from infra.tpu.config import TpuConfig
from infra.tpu.request import build_request
from tests.buckets import empty_bucket
from tests.devices.support import needs_xla
from tests.flows.support import command
from tests.support import TESSERA, tessera_here, tessera_json, tessera_json_here
from tests.tpu.cloud import Fate
from tests.tpu.support import SLICE, settings_of, wait_for

pytestmark = needs_xla


def test_a_cancelled_flow_deletes_its_slice(cloud, bucket, images, services):
    cloud.fates = [Fate(hold="WAITING_FOR_RESOURCES")]
    # Several new shards, so that Ray has come and gone, as in any first run.
    changes = [f"storage={bucket}/cancelled", "data.shard_size=20"]
    arguments = command(images, *SLICE, *changes, name="cancelled")
    with subprocess.Popen([TESSERA, *map(str, arguments)]) as flow:
        wait_for(lambda: cloud.resources or flow.poll() is not None)
        flow.terminate()  # As a Prefect worker does.
    assert (flow.returncode, cloud.deleted_by, cloud.resources) == (143, ["client"], {})


@pytest.mark.parametrize(
    ("change", "denied", "message"),
    [
        ("compute.tpu.project=null", None, "--set compute.tpu.project=PROJECT"),
        ("storage=here", None, "Set storage=gs://BUCKET"),
        ("storage=gs://no-such-bucket/x", None, "Cannot write to gs://no-such-bucket/x"),
        ("compute.mesh.data=3", None, "there are 4. One that fits"),
        ("dalle.train.batch_size=6", None, "Use a multiple, such as 8"),
        (
            "dalle.model={width: 4096, num_layers: 20}",
            None,
            "It would fit with: .*tpu.type=v5litepod",
        ),
        ("compute.tpu.type=v6e-4", None, "us-west4-a offers no v6e-4"),
        ("compute.tpu.type=v9-4", None, "Set compute.tpu.runtime"),
        ("compute.tpu.external_ips=false", None, "no Cloud NAT"),
        ("seed=0", "tpu.nodes.delete", "vm@example.com may not delete TPUs"),
        ("seed=0", "storage.objects.create", "may not create objects"),
    ],
)
def test_what_is_free_to_check_is_checked_before_renting(cloud, bucket, change, denied, message):
    cloud.denied.add(denied)
    with pytest.raises(UserError, match=message):
        check(load_config("smoke", overrides=[*SLICE, f"storage={bucket}", change]), "register")
    assert cloud.history == []


def test_cloud_nat_serves_in_place_of_external_addresses(cloud, bucket):
    gateway = {"sourceSubnetworkIpRangesToNat": "ALL_SUBNETWORKS_ALL_IP_RANGES"}
    cloud.routers = [{"network": "global/networks/default", "nats": [gateway]}]
    overrides = [*SLICE, f"storage={bucket}", "compute.tpu.external_ips=false"]
    assert check(load_config("smoke", overrides=overrides), "register") == []


def test_the_bucket_of_a_vae_is_checked_too(cloud, bucket):
    with empty_bucket("gs") as other:
        overrides = [*SLICE, f"storage={bucket}", f"vae.storage={other}"]
        warnings = check(load_config("smoke", overrides=overrides), "register")
    assert [other in each for each in warnings] == [True, True]


@pytest.mark.parametrize(
    ("settings", "denied", "message"),
    [
        # Every new bucket comes with this policy.
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, None, "7 more days"),
        ({"versioning": {"enabled": True}}, None, "--no-versioning"),
        ({"location": "US"}, None, "is in us, but the slice is in us-west4"),
        ({"location": "EUROPE-WEST4"}, None, "--location us-west4"),
        ({}, "logging.logEntries.create", "--role roles/logging.logWriter"),
        ({}, "monitoring.timeSeries.create", "--role roles/monitoring.metricWriter"),
    ],
)
def test_what_is_costly_or_unwatched_gets_a_warning(
    cloud, bucket, monkeypatch, settings, denied, message
):
    cloud.denied.add(denied)
    for name, value in settings.items():
        monkeypatch.setitem(settings_of(bucket), name, value)
    (warning,) = check(load_config("smoke", overrides=[*SLICE, f"storage={bucket}"]), "register")
    assert message in warning


def test_plan_gives_a_request_that_the_client_takes():
    result = tessera_json_here("plan", "coco", "--set", "compute.tpu.service_account=a@b.c")
    request = tpu_v2.CreateQueuedResourceRequest.from_json(json.dumps(result["tpu_request"]))
    node = request.queued_resource.tpu.node_spec[0].node
    assert (node.accelerator_type, node.runtime_version) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert (node.service_account.email, node.labels["managed-by"]) == ("a@b.c", "tessera")
    assert "spot" in request.queued_resource
    assert result["fits"]
    assert result["stages"]["encode"] == "a v5e-16 TPU slice"


@pytest.mark.parametrize(
    ("capacity", "reservation", "tier", "name"),
    [
        ("on-demand", None, None, ""),
        ("reserved", None, "guaranteed", "projects/p/locations/us-east5-a/reservations/-"),
        ("reserved", "mine", "guaranteed", "projects/p/locations/us-east5-a/reservations/mine"),
    ],
)
def test_other_ways_to_pay(capacity, reservation, tier, name):
    config = TpuConfig("p", "us-east5-a", "v5p-8", capacity=capacity, reservation=reservation)
    text = json.dumps(build_request(config, "gs://b", "m", uuid.uuid4(), 60))
    resource = tpu_v2.CreateQueuedResourceRequest.from_json(text).queued_resource
    assert tpu_v2.QueuedResource.pb(resource).WhichOneof("tier") == tier
    assert resource.reservation_name == name


def test_the_vms_get_pinned_packages_and_none_of_the_flows():
    pins = dict(each.split("==") for each in payload.requirements())
    assert {"torch", "torch-xla", "libtpu", "jax", "gcsfs", "pyarrow"} <= pins.keys()
    assert not {"prefect", "ray", "mlflow"} & pins.keys()
    for name in ("jax", "jaxlib", "ml-dtypes", "opt-einsum", "scipy"):
        assert pins[name] == metadata.version(name)


def test_the_archive_holds_this_code_and_changes_only_with_it(monkeypatch):
    archive = payload.archive()
    root = Path(__file__).parents[2]
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {each.name: tar.extractfile(each).read() for each in tar}
    assert files.pop("requirements.txt").decode().split() == payload.requirements()
    for package in ("infra", "models", "tasks"):
        for file in (root / package).rglob("*.py"):
            assert files[str(file.relative_to(root))] == file.read_bytes()
    # A flow reattaches to a slice only if the bytes are the same, on another day too.
    monkeypatch.setattr(time, "time", lambda: 2e9)
    monkeypatch.setattr(payload.code, "files", lambda: dict(reversed(files.items())))
    assert payload.archive() == archive
    files["tasks/jobs/host/runner.py"] += b"\n"
    assert payload.archive() != archive


def test_listing_and_reaping_touch_only_what_is_ours_and_stale(cloud, bucket, in_process):
    from flows.reaper import reaper

    api = TpuApi("my-project")
    config = TpuConfig("my-project", "us-west4-a", "v5e-4")
    states = {
        "foreign": "SUSPENDED",
        "namesake": "SUSPENDED",
        "preempted": "SUSPENDED",
        "overdue": "ACTIVE",
        "busy": "ACTIVE",
    }
    for name, state in states.items():
        cloud.fates = [Fate(hold="CREATING")]
        api.create(build_request(config, bucket, name, uuid.uuid4(), 3600))
        cloud.history[-1].state = state
        cloud.history[-1].was_active = name != "namesake"
    foreign, namesake, _, overdue, _ = cloud.history
    del cloud.resources[foreign.body["name"]]
    foreign.body["name"] = f"{config.parent}/queuedResources/theirs"
    cloud.resources[foreign.body["name"]] = foreign
    namesake.node["labels"] = {"managed-by": "another"}
    overdue.created = time.time() - 3 * 3600
    project = ["--project", "my-project"]
    listed = {each["name"]: each for each in tessera_json("tpu", "list", *project)["slices"]}
    stale = {name: each["stale"] for name, each in listed.items()}
    assert stale == {"busy": None, "overdue": "past its deadline", "preempted": "preempted"}
    assert [each["name"] for each in reaper("my-project")["deleted"]] == ["overdue", "preempted"]
    refusal = tessera_here("tpu", "reap", "theirs", *project, status=2).stderr
    assert "only those that it rented" in refusal
    deleted = tessera_here("tpu", "reap", listed["busy"]["id"], *project).stdout
    assert "Deleted tessera-busy" in deleted
    assert list(cloud.resources.values()) == [namesake, foreign]
    cloud.resources.clear()
