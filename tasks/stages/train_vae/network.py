"""The pretrained network behind the perceptual loss. Jobs read a copy of it from the storage."""

from typing import Any

from infra.errors import UserError
from infra.storage.manifest import File, file_sha256
from models.io.hub_client import HubError
from tasks.artifacts.pinning.pretrained import ModelClass, check_safetensors, pin

WEIGHTS = "model.safetensors"
_RESNET_18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}


def fetch_network(name: str) -> File:
    """Return its weights, whose hash is all that a key holds of it."""

    def recognise(config: dict[str, Any]) -> ModelClass:
        if not _RESNET_18.items() <= config.items():
            raise UserError(
                f"vae.loss.network should be a ResNet-18 of transformers. {name} is not."
            )
        return ModelClass("transformers", "ResNetModel")

    try:
        network = pin(name, [""], recognise)
    except UserError as error:
        if not isinstance(error.__cause__, HubError):
            raise
        raise UserError(
            f"{error} It is for vae.loss.network. To train with squared error alone, add "
            "--set vae.loss.perceptual_weight=0 --set vae.loss.adversarial_weight=0"
        ) from error
    check_safetensors(network)
    path = network.files().find(WEIGHTS)
    if path is None:
        raise UserError(f"The weights of {name} are in shards. Save them as one {WEIGHTS}.")
    return File(str(path), path.stat().st_size, file_sha256(path))
