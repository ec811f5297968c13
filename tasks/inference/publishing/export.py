"""A model as a folder to publish: a bundle, an MLflow model and a Hugging Face card in one."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.tracking import registry
from models.family import PublishedFamily
from tasks.artifacts.bundles import BUNDLE_IN_MODEL, locator, write_bundle
from tasks.artifacts.lineage import evaluation_of
from tasks.artifacts.pinning.pretrained import licence_of
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.inference.publishing.card import SAMPLES, model_card
from tasks.inference.publishing.packaging import save_model


def export_model(model: str, folder: Path, merge: bool = False, is_for_hub: bool = False) -> str:
    """Write the folder, and return the model's URI. `merge` folds adapters into the weights."""
    stored = find_model(model)
    spec = stored.spec
    if merge and not (spec.base or spec.lora):
        raise UserError(f"{stored.uri} has no adapters or base to merge. Leave out --merge.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Give a new folder.")
    is_bundle = not (merge and spec.base)
    if is_for_hub and is_bundle:
        _refuse_local_parts(stored)

    # These import torch.
    from models.io.loading import ModelFiles
    from tasks.inference.publishing import adapters

    samples = _samples(stored)
    card = model_card(stored, folder.absolute().name, bool(samples), is_bundle)
    card = _front_matter(stored, merge) + card
    family = spec.family
    parts = ModelFiles(locator(stored.files))
    if is_bundle:
        with tempfile.TemporaryDirectory() as scratch:
            files = adapters.merged_files(stored, Path(scratch)) if merge else stored.files
            write_bundle(files, stored.sampling, folder)
            _add_mlflow_model(replace(stored, files=files), folder)
    if isinstance(family, PublishedFamily) and merge:
        family.write_merged(parts, folder)
        _drop_local_paths(folder)
    elif isinstance(family, PublishedFamily) and spec.lora and spec.has_base_weights:
        family.write_adapter(parts, folder)
    if samples:
        (folder / SAMPLES).write_bytes(samples)
    (folder / "README.md").write_text(card + "\n", "utf-8")
    return stored.uri


def _refuse_local_parts(stored: StoredModel) -> None:
    """A bundle names its published parts, and one in a folder here would give that path away."""
    spec = stored.spec
    for part in filter(None, [spec.base, spec.text_encoder, spec.autoencoder.base]):
        if Path(part["name"]).is_absolute():
            remedy = "Add --merge, or train" if spec.base else "Train"
            raise UserError(
                f"{stored.uri} needs the folder {part['name']}, so it would not work from the Hub "
                f"and would show that path. {remedy} it from that part's name on the Hub."
            )


def _drop_local_paths(folder: Path) -> None:
    """A library notes in each config where it loaded that part from, which is a path here."""
    for file in [*folder.rglob("*config.json"), *folder.glob("model_index.json")]:
        config = json.loads(file.read_bytes())
        kept = {name: value for name, value in config.items() if name.strip("_") != "name_or_path"}
        if kept != config:
            file.write_text(json.dumps(kept, indent=2) + "\n", "utf-8")


def _front_matter(stored: StoredModel, is_merged: bool) -> str:
    spec = stored.spec
    tasks = (task.replace("_", "-") for task in spec.tasks)
    values: dict[str, Any] = {
        "pipeline_tag": "text-to-image",
        "library_name": "tessera",
        "tags": ["tessera", *tasks],
    }
    if spec.trigger:
        values["instance_prompt"] = spec.trigger
    if base := spec.base:
        values |= licence_of(base) or {}
        if is_merged or spec.family.keeps_adapters:  # That library opens the folder.
            values["library_name"] = base["library"]
        if spec.lora and not is_merged:
            values["tags"].append("lora")
        if not Path(base["name"]).is_absolute():
            is_adapter = spec.lora and not is_merged
            values["base_model"] = base["name"]
            values["base_model_relation"] = "adapter" if is_adapter else "finetune"
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in values.items())
    return f"---\n{lines}---\n\n"


def _samples(stored: StoredModel) -> bytes | None:
    """Fetch the sheet of its evaluation, so that no model is loaded here."""
    if registry.is_registry_uri(stored.uri):
        return registry.run_file(registry.resolve(stored.uri), "evaluation", SAMPLES)
    evaluation = evaluation_of(stored.uri, stored.sampling)
    return evaluation.files[SAMPLES].read() if evaluation else None


def _add_mlflow_model(stored: StoredModel, folder: Path) -> None:
    """Make the folder an MLflow model. Without a `data` entry, its loader gets the folder."""
    from mlflow.models import Model

    small = {name: file for name, file in stored.files.items() if name.endswith(".json")}
    with tempfile.TemporaryDirectory() as scratch:
        saved = save_model(small, stored.sampling, Path(scratch))
        shutil.rmtree((saved / BUNDLE_IN_MODEL).parent)
        description = Model.load(saved)
        del description.flavors["python_function"]["data"]
        description.model_size_bytes = sum(file.size for file in stored.files.values())
        description.save(saved / "MLmodel")
        shutil.copytree(saved, folder, dirs_exist_ok=True)
