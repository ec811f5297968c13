"""`tessera run`, `plan` and `tpu` with slices."""

import json
import subprocess
import time
import uuid

import pytest
from google.cloud import tpu_v2

from flows.config import load_config
from flows.preflight import check
from infra import storage, tracking
from infra.errors import UserError
from infra.tpu import payload
from infra.tpu.api import TpuApi
from infra.tpu.config import TpuConfig
from infra.tpu.request import build_request
from tests.devices.support import needs_xla
from tests.flows.support import command
from tests.support import TESSERA, tessera, tessera_here, tessera_json, tessera_json_here
from tests.tpu.cloud import Fate
from tests.tpu.support import SLICE, TIMING, wait_for, weights

pytestmark = needs_xla


def test_a_killed_flow_reattaches_and_one_xla_slice_serves_every_stage(
    cloud, bucket, pictures, services, monkeypatch
):
    monkeypatch.setenv("TESSERA_TPU_TIMING", json.dumps(TIMING | {"idle": 300, "beat": 0.5}))
    changes = [
        "compute.mesh.model=2",
        "vae.train.steps=60",
        "vae.min_code_usage=0",
        "dalle.train.steps=10",
    ]
    changes += ["evaluate.samples_per_prompt=2", "evaluate.prompts=[a red circle]"]
    arguments = command(pictures, *SLICE, *changes, f"storage={bucket}/whole", name="pod")

    def has_saved():
        assert killed.poll() is None
        fs, path = storage.filesystem(f"{bucket}/whole/jobs")
        return any("/step-" in name for name in fs.find(path))

    with subprocess.Popen([TESSERA, *map(str, arguments)]) as killed:
        try:
            wait_for(has_saved)
        finally:
            killed.kill()
    done = tessera(*arguments, "--json")
    result = json.loads(done.stdout)
    assert (result["model"], len(cloud.history), cloud.resources) == ("models:/pod/1", 1, {})
    assert "Going on with the slice" in done.stderr
    assert "Ray" not in done.stderr
    started = [line for line in cloud.history[0].machines[0].log.splitlines() if "Starting" in line]
    kinds = [line.partition("/jobs/")[2].partition("-")[0] for line in started]
    assert kinds == ["vae", "tokens", "dalle", "evaluation"]
    client = tracking.client()
    run = client.get_run(client.get_model_version("pod", "1").run_id)
    assert run.data.metrics["tpu/chip_hours"] > 0
    assert len(client.get_metric_history(run.info.run_id, "train_vae/loss")) == 6

    here = [*changes, "compute.device=xla", f"storage={bucket}/here"]
    env = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": 4, "OMP_NUM_THREADS": 1}
    unbroken = tessera_json_here(*command(pictures, *here, name="pod", until="train_vae"), env=env)
    assert weights(result["stages"]["train_vae"]["uri"]) == weights(
        unbroken["stages"]["train_vae"]["uri"]
    )


def test_a_cancelled_flow_deletes_its_slice(cloud, bucket, pictures, services):
    cloud.fates = [Fate(hold="WAITING_FOR_RESOURCES")]
    # Several new shards, so that Ray has come and gone, as in any first run.
    changes = [f"storage={bucket}/cancelled", "data.shard_size=20"]
    arguments = command(pictures, *SLICE, *changes, name="cancelled")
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
            "dalle.model={width: 4096, num_layers: 24}",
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


def test_plan_gives_a_request_that_the_client_takes():
    result = tessera_json_here("plan", "coco", "--set", "compute.tpu.service_account=a@b.c")
    request = tpu_v2.CreateQueuedResourceRequest.from_json(json.dumps(result["tpu_request"]))
    node = request.queued_resource.tpu.node_spec[0].node
    assert (node.accelerator_type, node.runtime_version) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert (node.service_account.email, node.labels["managed-by"]) == ("a@b.c", "tessera")
    assert "spot" in request.queued_resource
    assert result["fits"]
    assert result["stages"]["encode"] == "a v5e-16 TPU slice"


@pytest.mark.parametrize(("capacity", "tier"), [("on-demand", None), ("reserved", "guaranteed")])
def test_other_ways_to_pay(capacity, tier):
    config = TpuConfig("p", "us-east5-a", "v5p-8", capacity=capacity)
    text = json.dumps(build_request(config, "gs://b", "m", uuid.uuid4(), 60))
    resource = tpu_v2.CreateQueuedResourceRequest.from_json(text).queued_resource
    assert tpu_v2.QueuedResource.pb(resource).WhichOneof("tier") == tier


def test_the_vms_get_pinned_packages_and_none_of_the_flows():
    pins = dict(each.split("==") for each in payload.requirements())
    assert {"torch", "torch-xla", "libtpu", "jax", "gcsfs", "pyarrow"} <= pins.keys()
    assert not {"prefect", "ray", "mlflow"} & pins.keys()
    assert payload.archive() == payload.archive()


def test_listing_and_reaping_touch_only_what_is_ours_and_stale(cloud, bucket, services):
    from flows.reaper import reaper

    api, config = TpuApi("my-project"), TpuConfig("my-project", "us-west4-a", "v5e-4")
    states = {
        "foreign": "SUSPENDED",
        "preempted": "SUSPENDED",
        "overdue": "ACTIVE",
        "busy": "ACTIVE",
    }
    for name, state in states.items():
        cloud.fates = [Fate(hold="CREATING")]
        api.create(build_request(config, bucket, name, uuid.uuid4(), 3600))
        cloud.history[-1].state = state
    foreign, _, overdue, _ = cloud.history
    foreign.node["labels"], overdue.created = {}, time.time() - 3 * 3600
    project = ["--project", "my-project"]
    listed = {each["name"]: each for each in tessera_json("tpu", "list", *project)["slices"]}
    stale = {name: each["stale"] for name, each in listed.items()}
    assert stale == {"busy": None, "overdue": "past its deadline", "preempted": "preempted"}
    assert [each["name"] for each in reaper("my-project")["deleted"]] == ["overdue", "preempted"]
    theirs = foreign.body["name"].rpartition("/")[2]
    refusal = tessera_here("tpu", "reap", theirs, *project, status=2).stderr
    assert "only those with its labels" in refusal
    assert "Deleted tessera-busy" in tessera("tpu", "reap", listed["busy"]["id"], *project).stdout
    assert cloud.resources.pop(foreign.body["name"]) is foreign
