"""Finding stored work whose key holds a setting that its family of generator never had.

Format 2 let a flow model take `z_loss`, for instance, and ignored it everywhere but in the key.
"""

from collections.abc import Mapping
from typing import Any

from infra import storage
from infra.storage.manifest import MANIFEST, stage_key
from models.config import GeneratorConfig
from tasks.artifacts.keys import from_json, keyed
from tasks.artifacts.kinds import output_uri
from tasks.artifacts.parts import OutputFolder


def key_under(
    root: str, kind: str, version: int, inputs: dict[str, str], settings: dict[str, Any]
) -> str:
    """Return the key of this work, or that of stored work which differs only by such settings."""
    key = stage_key(kind, version, inputs, settings)
    # An empty file, which says that the root had no output of this kind before the present format.
    marker = storage.join(root, "migrations", f"no-ignored-settings-in-{kind}")
    if storage.exists(marker) or storage.exists(f"{output_uri(root, kind, key)}/{MANIFEST}"):
        return key
    folder = OutputFolder(root, kind)
    if not folder.begun():
        storage.write_bytes(marker, b"")
    for each in folder.finished():
        has_these_inputs = each.key == stage_key(kind, version, inputs, each.settings)
        if has_these_inputs and stage_key(kind, version, inputs, _upgraded(each.settings)) == key:
            return each.key
    return key


def _upgraded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are those under `dalle`, or hold those."""
    if "dalle" in settings:
        return {**settings, "dalle": _upgraded(settings["dalle"])}
    return {**settings, "model": keyed(from_json(GeneratorConfig, settings["model"]))}
