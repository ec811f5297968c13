"""The register stage: the VAE and the whole model become versions in the MLflow registry."""

import dataclasses
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from infra import registry, storage, tracking
from infra.manifest import File, Manifest, stage_key
from infra.registry import Version
from models.config import SamplingConfig
from tasks.bundles import content_digest, select
from tasks.keys import keyed
from tasks.serving.packaging import save_model
from tasks.stage import Context, StageResult, Stopwatch, stage_task

_VERSION = 1
_DECIDED = "tessera.decision"


@dataclass(frozen=True)
class Registration:
    stage: StageResult
    model: str
    promoted: bool


@stage_task
def register(context: Context, dalle_uri: str, sampling: SamplingConfig) -> Registration:
    stopwatch = Stopwatch("register")
    dalle = Manifest.load(dalle_uri, "dalle")
    files, settings = select(dalle.files), keyed(sampling)
    inputs = {"model": content_digest(files)}
    key = stage_key("bundle", _VERSION, inputs, settings)
    details = {
        "sampling": dataclasses.asdict(sampling),
        "sources": {"dalle": storage.relative(dalle.uri, context.root)},
    }
    uri = storage.join(context.root, "bundles", key)
    bundle = Manifest(uri, "bundle", key, inputs, settings, files, details=details).commit()
    vae = select(files, "vae")
    with tracking.lock():
        _version(f"{context.name}-vae", content_digest(vae), vae, bundle, context.tracking)
        version, is_new = _version(context.name, key, files, bundle, context.tracking)
        promoted = _promote(version)
    output = dataclasses.replace(bundle, metrics={"version": version.number})
    return Registration(stopwatch.result(output, is_new, "version"), version.uri, promoted)


def _version(
    name: str, key: str, files: Mapping[str, File], bundle: Manifest, run: tracking.Run
) -> tuple[Version, bool]:
    if found := registry.find(name, key):
        return found, False
    with tempfile.TemporaryDirectory() as temporary:
        folder = save_model(files, bundle.details["sampling"], Path(temporary))
        return registry.add(name, key, folder, run, {"tessera.bundle": bundle.uri}), True


def _promote(version: Version) -> bool:
    """Make a version the champion, once: a rerun must not undo a person's choice of another."""
    if registry.tags(version).get(_DECIDED):
        return False
    registry.promote(version)
    registry.set_tag(version, _DECIDED, "promoted")
    return True
