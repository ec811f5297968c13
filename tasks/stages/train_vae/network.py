"""The pretrained network behind the perceptual loss. Jobs read a copy of it from the storage."""

import json

from infra.errors import UserError
from infra.runtime import telemetry
from infra.storage.manifest import File, file_sha256
from models.io.hub import HubError, find_snapshot, settle_commit
from tasks.artifacts.pretrained import check_safetensors, config_path, folder_or_name

WEIGHTS = "model.safetensors"
_RESNET_18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}


def fetch_network(name: str) -> File:
    """Return its weights, whose hash is all that a key holds of it."""
    telemetry.switch_off()
    try:
        latest, _ = find_snapshot(folder_or_name(name), None, [""])
        snapshot = settle_commit(latest, None, "", "")
        config = config_path(snapshot, "")
    except HubError as error:
        raise UserError(
            f"{error} It is for vae.loss.network. To train with squared error alone, add "
            "--set vae.loss.perceptual_weight=0 --set vae.loss.adversarial_weight=0"
        ) from error
    name = snapshot.name
    if not _RESNET_18.items() <= json.loads(config.read_bytes()).items():
        raise UserError(f"vae.loss.network should be a ResNet-18 of transformers. {name} is not.")
    check_safetensors(name, "", "transformers", snapshot.options)
    path = config.with_name(WEIGHTS)
    return File(str(path), path.stat().st_size, file_sha256(path))
