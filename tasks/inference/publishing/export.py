"""A model as a folder to publish: a bundle, an MLflow model and a Hugging Face card in one."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.tracking import registry
from tasks.artifacts.bundles import BUNDLE_IN_MODEL, write_bundle
from tasks.artifacts.lineage import evaluation_of
from tasks.artifacts.pretrained import licence_of
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.inference.publishing.card import SAMPLES, model_card
from tasks.inference.publishing.packaging import save_model


def export_model(model: str, folder: Path, merge: bool = False) -> str:
    """Write the folder, and return the model's URI. `merge` folds adapters into the weights."""
    from tasks.inference.publishing import adapters  # It imports torch.

    stored = find_model(model)
    spec = stored.spec
    if merge and not (spec.base or spec.lora):
        raise UserError(f"{stored.uri} has no adapters or base to merge. Leave out --merge.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Give a new folder.")
    samples = _samples(stored)
    is_bundle = not (merge and spec.base)
    card = model_card(stored, folder.absolute().name, bool(samples), is_bundle)
    card = _front_matter(stored, merge) + card
    if is_bundle:
        with tempfile.TemporaryDirectory() as scratch:
            files = adapters.merged_files(stored, Path(scratch)) if merge else stored.files
            write_bundle(files, stored.sampling, folder)
            _add_mlflow_model(replace(stored, files=files), folder)
    else:
        adapters.write_published(stored, folder)
    if spec.lora and spec.has_base_weights and not merge:
        adapters.write_peft_adapter(stored, folder)
    if samples:
        (folder / SAMPLES).write_bytes(samples)
    (folder / "README.md").write_text(card + "\n", "utf-8")
    return stored.uri


def _front_matter(stored: StoredModel, is_merged: bool) -> str:
    spec = stored.spec
    tasks = (task.replace("_", "-") for task in spec.tasks)
    values: dict[str, Any] = {
        "pipeline_tag": "text-to-image",
        "library_name": "tessera",
        "tags": ["tessera", *tasks],
    }
    if base := spec.base:
        values |= licence_of(base) or {}
        values |= {"library_name": base["library"]} if is_merged else {}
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
