"""The files that MLflow keeps for a version, which deleting the version does not remove.

They belong to a logged model, which is a record in the experiment and outlives the version.
"""

import contextlib
import re
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from infra import storage, tracking
from infra.tracking import registry
from infra.tracking.paging import all_pages, all_versions
from infra.tracking.registry import Version

_MODEL_ID = re.compile(r"m-[0-9a-f]{32}")
_LONGEST_REGISTRATION = 86400  # Seconds. A run that was killed is marked as running for good.


def ids_of(record: Any) -> set[str]:
    """Return the ID of the logged model that has a version's files, if one does."""
    source = record.source
    if source.startswith(("models:", "runs:")):  # It was copied, or registered in MLflow's UI.
        source = registry.location(Version.of(record))
    return set(_MODEL_ID.findall(source))


def unused(deleted: Collection[Version], only_theirs: bool) -> list[Any]:
    """List the logged models that no version has, once those `deleted` are gone.

    Unless `only_theirs`, that includes what earlier deletions and killed runs have left.
    """
    from mlflow.entities import ViewType

    client = tracking.client()
    with tracking.naming_an_outage():
        theirs = {each for version in deleted for each in ids_of(registry.record_of(version))}
        experiments = all_pages(client.search_experiments, view_type=ViewType.ALL)
        names = {each.experiment_id: registry.logged_name(each.name) for each in experiments}
        models = [
            model
            for model in all_pages(client.search_logged_models, experiment_ids=list(names))
            if (model.model_id in theirs or (not only_theirs and _is_settled_here(model)))
            and _is_ours(model, names[model.experiment_id])
        ]
        # The versions are read last, so that a run which has ended meanwhile has its own listed.
        versions = (each for each in all_versions(client, None) if Version.of(each) not in deleted)
        used = set().union(*map(ids_of, versions))
    return [model for model in models if model.model_id not in used]


def _is_ours(model: Any, experiment: str) -> bool:
    """Tell whether Tessera logged it, in a folder that holds nothing else."""
    if model.name not in (experiment, f"{experiment}-vae") or not model.source_run_id:
        return False
    run = tracking.find_run(model.source_run_id)
    is_our_run = run is not None and tracking.KEY_TAG in run.data.tags
    return is_our_run and model.model_id in model.artifact_location


def _is_settled_here(model: Any) -> bool:
    """Tell whether any version that it is ever to have would be in this registry by now."""
    if model.tags.get(registry.REGISTRY_TAG, "") != tracking.registry_mark():
        return False
    is_new = model.creation_timestamp / 1000 > time.time() - _LONGEST_REGISTRATION
    run = is_new and model.source_run_id and tracking.find_run(model.source_run_id)
    return not run or run.info.status != "RUNNING"


def size(model: Any) -> int:
    """Count the bytes that removing it frees. A file that has a second name frees none."""
    folder = registry.path_or_url(model.artifact_location)
    if folder.startswith("/"):
        files = storage.find(folder).values()
        return sum(each["size"] for each in files if each["nlink"] == 1)
    with storage.attempting("list", folder):
        return sum(_sizes(_repository(model.artifact_location), None))


def remove(model_id: str, run_folders: Collection[str]) -> None:
    """Remove a logged model, and those folders of its run if no version is left that it made.

    The record goes last, so that whatever a kill leaves can be found again.
    """
    client = tracking.client()
    model = client.get_logged_model(model_id)
    run = client.get_run(str(model.source_run_id)).info
    folder = registry.path_or_url(model.artifact_location)
    with storage.attempting("delete", folder):
        _repository(model.artifact_location).delete_artifacts()
        if run.status != "RUNNING" and not client.search_model_versions(f"run_id = '{run.run_id}'"):
            files = _repository(run.artifact_uri)
            for each in files.list_artifacts():
                if each.is_dir and each.path in run_folders:
                    files.delete_artifacts(each.path)
    if folder.startswith("/"):
        with contextlib.suppress(OSError):  # MLflow leaves the folder that is named after the ID.
            Path(folder).parent.rmdir()
    shutil.rmtree(registry.download_folder(folder), ignore_errors=True)
    client.delete_logged_model(model_id)


def _repository(location: str) -> Any:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(location, tracking_uri=tracking.tracking_uri())


def _sizes(repository: Any, folder: str | None) -> Iterator[int]:
    for each in repository.list_artifacts(folder):
        if each.is_dir:
            yield from _sizes(repository, each.path)
        else:
            yield each.file_size or 0
