"""Pinning a pipeline of `diffusers`, whose `model_index.json` names its class and its components.

Only small files are fetched here. The weights come when a stage first needs them.
"""

import json
import posixpath
from typing import Any

from infra.errors import UserError, import_extra
from models.generators import published_families
from models.io.hub import CONFIG, find_snapshot
from models.io.hub_client import HubError
from models.io.published import HubRef
from models.spec import Reference
from tasks.artifacts.pinning.pretrained import ModelClass, folder_or_name, pin, read_licence

_INDEX = "model_index.json"
_SCHEDULER = "scheduler/scheduler_config.json"


def find_index(name: str, revision: str | None) -> dict[str, Any] | None:
    """Return the index of a pipeline, or None if the model is none or cannot be reached."""
    name = name if revision else folder_or_name(name)
    try:
        files, _ = find_snapshot(name, revision, [""], file=_INDEX)
        return files.read_json(_INDEX)
    except HubError:
        return None
    except json.JSONDecodeError as error:
        raise UserError(f"The {_INDEX} of {name} cannot be read ({error}). Restore it.") from None


def unknown_pipeline(model: str, index: dict[str, Any]) -> UserError:
    known = ", ".join(each.model_type for each in published_families() if each.components)
    return UserError(
        f"{model} is a {index.get('_class_name')}. The pipelines that Tessera can draw with and "
        f"tune are {known}."
    )


def pin_pipeline(
    name: str, revision: str | None, index: dict[str, Any]
) -> tuple[HubRef, Reference] | None:
    """Pin every component at one commit. Return the denoiser's reference, and a `base` with all.

    The result is None if no family has this class of pipeline.
    """
    kind = index.get("_class_name")
    family = next((each for each in published_families() if each.model_type == kind), None)
    if family is None:
        return None
    import_extra("diffusers", "finetune")
    folders = dict(family.components)
    denoiser = _pin_component(name, revision, folders.pop("denoiser"), index, family.architecture)
    commit = denoiser.files().commit
    vae = _pin_component(denoiser.name, commit, "vae", index)
    encoders = [_pin_component(denoiser.name, commit, each, index) for each in folders]
    scheduler = denoiser.files().read_json(_SCHEDULER)
    if not scheduler or not str(scheduler.get("_class_name")).endswith("Scheduler"):
        raise UserError(f"{denoiser.name} has no {_SCHEDULER} that names a scheduler. Restore it.")

    licence = {"licence": read_licence(denoiser.files())}
    first, *others = (each.as_json() for each in encoders)
    for other in others:  # A commit in a description would be in keys. They share the first's.
        del other["name"], other["revision"]
    components = {
        "index": index,
        "scheduler": scheduler,
        "vae": vae.as_json() | licence | {"config": vae.read_json(CONFIG)},
        "text_encoders": [first | licence, *others],
    }
    own = denoiser.as_json() | licence | {"config": denoiser.read_json(CONFIG)}
    return denoiser, own | components


def _pin_component(
    name: str, revision: str | None, folder: str, index: dict[str, Any], architecture: str = ""
) -> HubRef:
    library, stated = index.get(folder) or (None, None)
    if library not in ("diffusers", "transformers") or (architecture and stated != architecture):
        raise UserError(f"The {_INDEX} of {name} lacks the usual {folder}, so it cannot be used.")

    def recognise(config: dict[str, Any]) -> ModelClass:
        if "quantization_config" in config and library == "diffusers":
            raise UserError(
                f"{name} is quantized already. Name the model that it was made from, which "
                "dalle.train.frozen_weights can hold in as few bits."
            )
        return ModelClass(library, str(stated), needs_tokenizer=library == "transformers")

    ref = pin(name, [folder], recognise, revision=revision)
    weights, shard_index = (posixpath.join(folder, each) for each in ref.weight_names)
    files = ref.files()
    # This machine may have only the files that earlier stages have needed.
    if not (files.offline or files.find(shard_index) or files.has_file_now(weights)):
        raise UserError(
            f"{name} has no {weights}. Load the pipeline with diffusers if you trust it, and save "
            "it again."
        )
    return ref
