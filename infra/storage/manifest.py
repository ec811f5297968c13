"""Manifests: the record that a stage's output is complete, and of what it was made from.

An output is a folder. Its files are named after their content, so two writers can waste work
but never overwrite each other with different bytes. `manifest.json` is written last: no
manifest, no output. Paths are relative, so a storage root can be moved or copied whole.
"""

import dataclasses
import hashlib
import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infra import storage
from infra.errors import UserError

FORMAT = 2
MANIFEST = "manifest.json"
_CHECKSUM = "manifest_checksum"
"""The entry of `details` that holds the hash of all the rest. The oldest manifests lack it.

It is checked before the format is, so a format that hashes in another way must rename it.
"""
_TABLES = ("inputs", "settings", "files", "metrics", "details")


def digest(value: Any) -> str:
    """Return a stable 24-digit hash of any JSON value."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def stage_key(
    kind: str, version: int, inputs: Mapping[str, str], settings: Mapping[str, Any]
) -> str:
    """Return the name under which a stage's output is stored.

    `version` is the algorithm's: raise it when the same inputs would give another result. `inputs`
    are content digests. `settings` are those that change the result, and no others.
    """
    return digest([kind, version, dict(inputs), dict(settings)])


def file_sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class File:
    """A stored file. In memory `url` is absolute; in a manifest it is relative."""

    url: str
    size: int
    sha256: str

    def read(self) -> bytes:
        """Return the file's content, or raise `DamagedError` if it is not what was stored."""
        if (data := storage.read_if_there(self.url)) is None:
            raise DamagedError(self.url, "is missing")
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise DamagedError(self.url, "does not match its checksum")
        return data


class DamagedError(UserError):
    """A stored file is not what its manifest says.

    Repair learns from `url` which file to mend. The error keeps its type and its fields when it is
    pickled by a worker process or by Ray, and when a job passes it on in its exit status.
    """

    def __init__(self, url: str, problem: str) -> None:
        super().__init__(url, problem)
        self.url = url
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.url} {self.problem}. `tessera verify STORAGE --repair` mends a storage root "
            "and the registered models. Anything else must be copied or made again."
        )


def store(folder: str, name: str, content: bytes | Path) -> File:
    """Write bytes or a local file into an output folder, as `name` with its hash added."""
    if isinstance(content, Path):
        sha256 = file_sha256(content)
    else:
        sha256 = hashlib.sha256(content).hexdigest()
    stem, suffix = posixpath.splitext(name.replace("/", "-"))
    url = storage.join(folder, f"{stem}-{sha256[:16]}{suffix}")
    if isinstance(content, Path):
        storage.upload(content, url)
        return File(url, content.stat().st_size, sha256)
    storage.write_bytes(url, content)
    return File(url, len(content), sha256)


@dataclass(frozen=True)
class Manifest:
    """A finished output. `files` may point into other outputs under the same storage root."""

    uri: str
    kind: str
    key: str
    inputs: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, File] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT
    """The format in which it is stored."""

    def commit(self) -> "Manifest":
        """Publish the output. Every file must be stored already."""
        content: dict[str, Any] = dataclasses.asdict(self)
        del content["uri"]
        for entry in content["files"].values():
            entry["path"] = storage.relative(entry.pop("url"), self.uri)
        content = json.loads(json.dumps(content))  # As it will be when it is read.
        content["details"][_CHECKSUM] = digest(content)
        storage.write_json(storage.join(self.uri, MANIFEST), content)
        return self

    @classmethod
    def find(cls, uri: str) -> "Manifest | None":
        """Return the output at `uri`, or None if it was never finished."""
        uri = storage.absolute(uri)
        url = storage.join(uri, MANIFEST)
        if (data := storage.read_if_there(url)) is None:
            return None
        try:
            return cls._parse(uri, data)
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DamagedError(url, "is damaged, or is not a Tessera manifest") from None

    @classmethod
    def _parse(cls, uri: str, data: bytes) -> "Manifest":
        url = storage.join(uri, MANIFEST)
        content = json.loads(data)
        # This comes first, since damage to the format's own digit would pass for a newer format.
        checksum = content.get("details", {}).pop(_CHECKSUM, None)
        if checksum not in (None, digest(content)):
            raise DamagedError(url, "does not match its checksum")
        if content["format"] > FORMAT:
            raise UserError(
                f"{url} has format {content['format']}, and this Tessera reads up to {FORMAT}. "
                "Upgrade Tessera to open it."
            )
        tables = {name: dict(content[name].items()) for name in _TABLES}
        tables["files"] = {
            name: File(storage.join(uri, entry["path"]), entry["size"], entry["sha256"])
            for name, entry in content["files"].items()
        }
        return cls(uri, content["kind"], content["key"], **tables, format=content["format"])

    @classmethod
    def load(cls, uri: str, *kinds: str) -> "Manifest":
        """Return the output at `uri`, which must exist and be one of `kinds`, if any are given."""
        manifest = cls.find(uri)
        if manifest is None:
            raise UserError(f"There is no finished output at {uri}: it has no {MANIFEST}.")
        if kinds and manifest.kind not in kinds:
            raise UserError(f"{uri} holds {manifest.kind}, not {' or '.join(kinds)}.")
        return manifest
