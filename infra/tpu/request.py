"""The request for a slice, with its labels and its startup script. Nothing here sends it."""

import math
import re
import shlex
import sys
import uuid
from importlib import resources
from typing import Any
from urllib.parse import quote

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import digest
from infra.tpu.config import TpuConfig
from infra.tpu.environment import emulator, endpoint, metadata_endpoint, timing

OWNER_LABEL = "managed-by"
OWNER = "tessera"
NAME_LABEL = "tessera-name"
RENTAL_LABEL = "tessera-rental"
MAX_SECONDS_LABEL = "tessera-max-seconds"
FOLDER_KEY = "tessera-folder"

SLICE_ID = re.compile(r"tessera-(?P<name>[a-z0-9-]+)-[0-9a-f]{8}")
# The API may stop echoing a node's labels and metadata once the slice is active, but it always
# shows the node's ID. So that ID repeats what is needed to recognise the slice and to reap it.
NODE_ID = re.compile(r"tessera-(?P<rental>[0-9a-f]{32})-(?P<max_seconds>\d+)")

_UV = "uv==0.13.15"
_NEWEST_PYTHON = (3, 13)  # The last for which torch-xla has a wheel.
_LOG_BYTES = 64 * 1024
_HUGEPAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def label(text: str) -> str:
    """Reduce `text` to what a label's value and a resource's name may hold."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:24].strip("-") or "run"


def split_bucket(url: str) -> tuple[str, str]:
    """Return the bucket of a Cloud Storage URL, and the path in it."""
    match = re.fullmatch(r"(?:gs|gcs)://([a-z0-9][a-z0-9._-]*)(?:/(.*))?", url, re.DOTALL)
    if match is None:
        raise UserError(
            f"TPU VMs read their jobs from Cloud Storage, but the storage is {url}. "
            "Set storage=gs://BUCKET/FOLDER, with a bucket in the slice's region."
        )
    return match[1], match[2] or ""


def slice_id_for(root: str, name: str) -> str:
    """Return the slice's ID, which all runs of one model share, so that it can never have two."""
    return f"tessera-{label(name)}-{digest([root, name])[:8]}"


def rental_folder(root: str, rental: str) -> str:
    return storage.join(root, "tpu", rental)


def build_request(
    config: TpuConfig, root: str, name: str, rental: uuid.UUID, max_seconds: float
) -> dict[str, Any]:
    """Return a `CreateQueuedResourceRequest` as JSON. Sending it twice makes one slice.

    `rental` tells this slice from earlier ones with the same ID.
    """
    folder = rental_folder(root, rental.hex)
    seconds = max(1, math.ceil(max_seconds))
    slice_id = slice_id_for(root, name)
    node_id = f"tessera-{rental.hex}-{seconds}"
    script = startup_script(f"{config.parent}/queuedResources/{slice_id}", folder, seconds)
    network = {"network": config.network, "enableExternalIps": config.external_ips}
    node: dict[str, Any] = {
        "acceleratorType": config.accelerator_type,
        "runtimeVersion": config.runtime_version,
        "networkConfig": network,
        "labels": {
            OWNER_LABEL: OWNER,
            NAME_LABEL: label(name),
            RENTAL_LABEL: rental.hex,
            MAX_SECONDS_LABEL: str(seconds),
        },
        "metadata": {"startup-script": script, FOLDER_KEY: folder},
    }
    resource: dict[str, Any] = {
        "tpu": {"nodeSpec": [{"parent": config.parent, "nodeId": node_id, "node": node}]},
        "queueingPolicy": {"validUntilDuration": f"{math.ceil(config.max_wait_hours * 3600)}s"},
    }
    if config.subnetwork:
        network["subnetwork"] = config.subnetwork
    if config.service_account:
        node["serviceAccount"] = {"email": config.service_account}
    if config.capacity == "spot":
        resource["spot"] = {}
    if config.capacity == "reserved":
        resource["guaranteed"] = {}
        node["schedulingConfig"] = {"reserved": True}
        reservation = config.reservation or "-"  # Any of the project's, as gcloud asks for it.
        within = "" if "/" in reservation else f"{config.parent}/reservations/"
        resource["reservationName"] = within + reservation
    return {
        "parent": config.parent,
        "queuedResourceId": slice_id,
        "requestId": str(rental),
        "queuedResource": resource,
    }


def startup_script(resource: str, folder: str, max_seconds: int) -> str:
    """Return the script that each host runs when it boots, with this slice's settings in it."""
    bucket, path = split_bucket(folder)
    objects = f"storage/v1/b/{bucket}/o"
    prefix = quote(f"{path}/", safe="")
    settings = {
        "METADATA": metadata_endpoint(),
        "SLICE": f"{endpoint('tpu')}/v2/{resource}",
        "FOLDER": folder,
        "DOWNLOAD": f"{endpoint('storage')}/{objects}/{prefix}",
        "UPLOAD": f"{endpoint('storage')}/upload/{objects}?uploadType=media&name={prefix}",
        "MAX_SECONDS": max_seconds,
        "BEAT": timing().beat,
        "LOG_BYTES": _LOG_BYTES,
        "PYTHON": "{}.{}".format(*min(sys.version_info[:2], _NEWEST_PYTHON)),
        "UV": _UV,
        # A fake's hosts are processes on this machine, whose kernel they must leave alone.
        "HUGEPAGES": "hugepages" if emulator() else _HUGEPAGES,
    }
    lines = "\n".join(f"{name}={shlex.quote(str(value))}" for name, value in settings.items())
    template = resources.files(__package__).joinpath("startup.sh").read_text()
    return template.replace("# @SETTINGS@", lines)
