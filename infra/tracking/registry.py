"""The MLflow model registry."""

import json
import posixpath
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from infra import storage, tracking
from infra.errors import UserError
from infra.storage.manifest import digest
from infra.tracking import or_none
from infra.tracking.paging import all_pages, all_versions

CHAMPION = "champion"
CHALLENGER = "challenger"
BUNDLE_TAG = "tessera.bundle"
DECISION_TAG = "tessera.decision"
REASON_TAG = "tessera.reason"
_EVALUATION_TAG = "tessera.evaluation"
REPLACED_TAG = "tessera.replaced"
"""The number of the champion whose place a version took, to which a rollback returns."""
REGISTRY_TAG = "tessera.registry"
"""On a logged model whose version is in a registry apart from the runs."""
_MAX_LISTED = 20
_MAX_DESCRIPTION_LENGTH = 5000
_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[^/]+)|/(?P<number>\d+))")


@dataclass(frozen=True)
class Version:
    name: str
    number: int

    @classmethod
    def of(cls, record: Any) -> "Version":
        """Name the version that one of MLflow's records describes."""
        return cls(record.name, int(record.version))

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


def is_registry_uri(uri: str) -> bool:
    return uri.startswith("models:")


def name_and_number(uri: str) -> tuple[str, int | None] | None:
    """What a registry URI says by itself. An alias has no number until it is resolved."""
    match = _URI.fullmatch(uri)
    return (match["name"], int(match["number"] or 0) or None) if match else None


def resolve(uri: str) -> Version:
    """The version that `models:/NAME@ALIAS` or `models:/NAME/NUMBER` means now."""
    if (found := look_up(uri)) is None:
        raise UserError(f"The registry has no {uri}. {_what_there_is(uri)}")
    return Version.of(found)


def look_up(uri: str) -> Any:
    """Return MLflow's record of the version that a URI means, or None if there is none."""
    match = _URI.fullmatch(uri)
    if match is None:
        raise UserError(f"{uri} should look like models:/NAME@{CHAMPION} or models:/NAME/3.")
    client = tracking.client()
    if match["alias"]:
        return or_none(lambda: client.get_model_version_by_alias(match["name"], match["alias"]))
    return or_none(lambda: client.get_model_version(match["name"], match["number"]))


def _what_there_is(uri: str) -> str:
    """List the versions of the model that a URI names, or else the models."""
    name, number = name_and_number(uri) or ("", None)
    models = list(aliases())
    if name not in models:
        return (
            f"Its models are: {_listed(models) or 'none yet'}. TESSERA_HOME and "
            "MLFLOW_TRACKING_URI choose the registry."
        )
    own = versions(name)
    labels = [" @".join([str(each.number), *names]) for each, names in own.items()]
    # MLflow numbers versions in order, and never uses a number again.
    is_deleted = number is not None and any(each.number > number for each in own)
    start = "It has been deleted. " if is_deleted else ""
    return f"{start}The versions of {name} are: {_listed(labels) or 'none'}."


def _listed(names: list[str]) -> str:
    num_more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {num_more:,} more" if num_more > 0 else "")


def aliases() -> dict[str, dict[str, int]]:
    """For each registered model, the number of the version that has each of its aliases."""
    with tracking.naming_an_outage():
        return {
            model.name: {alias: int(number) for alias, number in model.aliases.items()}
            for model in all_pages(tracking.client().search_registered_models)
        }


def versions(name: str | None = None) -> dict[Version, list[str]]:
    """The aliases of every version, or of one model's, by name and then newest first."""
    found = sorted(tags_of_versions(name), key=lambda each: (each.name, -each.number))
    numbers = aliases()
    return {
        version: [a for a, at in numbers.get(version.name, {}).items() if at == version.number]
        for version in found
    }


def model_tags(name: str) -> dict[str, str]:
    model = or_none(lambda: tracking.client().get_registered_model(name))
    return model.tags if model else {}


def bundles() -> dict[Version, str]:
    """For each version that Tessera registered, where its bundle lay in storage."""
    every = tags_of_versions().items()
    return {version: tags[BUNDLE_TAG] for version, tags in every if BUNDLE_TAG in tags}


def tags_of_versions(name: str | None = None) -> dict[Version, dict[str, str]]:
    """Return the tags of every version, or of one model's."""
    with tracking.naming_an_outage():
        found = all_versions(tracking.client(), name and f"name = '{name}'")
        return {Version.of(each): each.tags for each in found}


def find(name: str, key: str) -> Version | None:
    """The version that was registered under `key`."""
    query = f"name = '{name}' and tags.`{tracking.KEY_TAG}` = '{key}'"
    found = tracking.client().search_model_versions(query)
    return Version.of(found[0]) if found else None


def add(name: str, key: str, folder: Path, run: tracking.Run, tags: Mapping[str, str]) -> Version:
    """Register a saved MLflow model. Hold `tracking.lock()` from `find` until this returns."""
    client = tracking.client()
    experiment_id = client.get_run(run.id).info.experiment_id
    mark = tracking.registry_mark()
    own_tags = {REGISTRY_TAG: mark} if mark else None
    model = client.create_logged_model(experiment_id, logged_name(name), run.id, own_tags)
    client.log_model_artifacts(model.model_id, str(folder))
    client.finalize_logged_model(model.model_id, "READY")
    if or_none(lambda: client.get_registered_model(name)) is None:
        client.create_registered_model(name)
    tags = {**tags, tracking.KEY_TAG: key}
    version = client.create_model_version(
        name, model.artifact_location, run.id, tags, model_id=model.model_id
    )
    return Version.of(version)


def logged_name(name: str) -> str:
    """Return a model's name in its experiment, where MLflow allows no dots."""
    return name.replace(".", "_")


def record_of(version: Version) -> Any:
    """Fetch a version as MLflow has it now."""
    with tracking.naming_an_outage():
        return tracking.client().get_model_version(version.name, str(version.number))


def tags(version: Version) -> dict[str, str]:
    return record_of(version).tags


def set_evaluation(version: Version, metrics: Mapping[str, float], run: tracking.Run) -> None:
    """Keep a version's figures with it, since its run may go on to evaluate other things."""
    method = ""
    if "scored_samples" in metrics:
        method = tracking.client().get_run(run.id).data.tags.get(tracking.SCORING_TAG, "")
    set_tag(version, _EVALUATION_TAG, json.dumps([metrics, method]))


def evaluation(version: Version) -> tuple[dict[str, float], str]:
    """Return its metrics, and how those that need a pretrained model were measured."""
    return evaluation_in(record_of(version))


def evaluation_in(record: Any) -> tuple[dict[str, float], str]:
    if own := record.tags.get(_EVALUATION_TAG):
        metrics, method = json.loads(own)
        return metrics, method
    run = record.run_id and tracking.find_run(record.run_id)
    if not run:  # An older VAE, and a version of format 1 or 2, has only its run.
        return {}, ""
    named = ((*name.partition("/"), value) for name, value in run.data.metrics.items())
    metrics = {name: value for group, _, name, value in named if group == "evaluation"}
    return metrics, run.data.tags.get(tracking.SCORING_TAG, "")


def run_tags(version: Version) -> dict[str, str]:
    """Those of the run that registered it."""
    return run.data.tags if (run := _run_of(version)) else {}


def run_file(version: Version, folder: str, name: str) -> bytes | None:
    """A file of the run that registered it, if that is still there."""
    run = _run_of(version)
    if not run or name not in tracking.Run(run.info.run_id).file_names(folder):
        return None
    with tempfile.TemporaryDirectory() as temporary:
        place = posixpath.join(folder, name)
        path = tracking.client().download_artifacts(run.info.run_id, place, temporary)
        return Path(path).read_bytes()


def _run_of(version: Version) -> Any:
    run_id = record_of(version).run_id
    return run_id and tracking.find_run(run_id)


def set_tag(version: Version, name: str, value: str) -> None:
    tracking.client().set_model_version_tag(version.name, str(version.number), name, value)


def describe(version: Version, markdown: str) -> None:
    text = markdown[:_MAX_DESCRIPTION_LENGTH]
    tracking.client().update_model_version(version.name, str(version.number), text)


def holder(name: str, alias: str) -> Version | None:
    found = or_none(lambda: tracking.client().get_model_version_by_alias(name, alias))
    return found and Version.of(found)


def set_alias(version: Version, alias: str) -> None:
    tracking.client().set_registered_model_alias(version.name, alias, str(version.number))


def promote(version: Version) -> Version | None:
    """Make a version the champion, and note and return the one whose place it takes."""
    with tracking.lock():
        if (before := holder(version.name, CHAMPION)) and before != version:
            set_tag(version, REPLACED_TAG, str(before.number))
        set_alias(version, CHAMPION)
        drop_challenger_alias(version)
    return before


def drop_challenger_alias(champion: Version) -> None:
    if holder(champion.name, CHALLENGER) == champion:
        tracking.client().delete_registered_model_alias(champion.name, CHALLENGER)


def roll_back(name: str) -> Version:
    """Give the champion's place back to the version that it took it from."""
    with tracking.lock():
        champion = resolve(f"models:/{name}@{CHAMPION}")
        if (number := tags(champion).get(REPLACED_TAG)) is None:
            raise UserError(
                f"{champion.uri} took no other version's place. Choose one with `tessera models "
                f"promote models:/{name}/NUMBER`."
            )
        before = Version(name, int(number))
        if look_up(before.uri) is None:
            raise UserError(
                f"{champion.uri} took the place of {before.uri}, which has been deleted, so it "
                f"stays the champion. Choose among those in `tessera models list {name}` with "
                f"`tessera models promote models:/{name}/NUMBER`."
            )
        set_alias(before, CHAMPION)
    return before


def location(version: Version) -> str:
    """The local path or the URL of the version's MLflow model."""
    with tracking.naming_an_outage():
        uri = tracking.client().get_model_version_download_uri(version.name, str(version.number))
    return path_or_url(uri)


def path_or_url(uri: str) -> str:
    return url2pathname(urlsplit(uri).path) if uri.startswith("file:") else uri


def downloads() -> Path:
    """The folder in which each remote model that has been downloaded has a folder."""
    return storage.home() / "cache" / "models"


def download_folder(source: str) -> Path:
    return downloads() / digest([tracking.tracking_uri(), source])


def download(version: Version) -> Path:
    """A local folder with the version's MLflow model. A remote one is downloaded once."""
    from mlflow.artifacts import download_artifacts

    source = location(version)
    uri = tracking.tracking_uri()
    if source.startswith("/"):
        return Path(source)
    folder = download_folder(source)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):  # A second caller waits, and then finds it there.
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
                part = download_artifacts(source, dst_path=f"{temporary}/part", tracking_uri=uri)
                Path(part).rename(folder)
    return folder
