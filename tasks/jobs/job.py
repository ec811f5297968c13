"""The description of a job, and the places in its folder."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from infra import storage
from infra.devices.compute import ComputeConfig
from infra.storage.manifest import Manifest
from tasks.artifacts.keys import from_json
from tasks.artifacts.kinds import output_uri

TRAINED = ("vae", "dalle")
"""The kinds of job that train, and so have curves and checkpoints."""


@dataclass(frozen=True)
class Spec:
    """Every setting that a kind of job needs, keyed or not. It is the `config` in `job.json`."""

    KIND: ClassVar[str]
    """Its name in the table of kinds."""
    VERSION: ClassVar[int] = 1
    """Raise it when the same inputs and settings would give another result."""
    SPLITS_LAYERS: ClassVar[bool] = True
    """Whether its model has layers for the mesh's `model` axis to divide."""
    seed: int = dataclasses.field(default=0, kw_only=True)

    @property
    def precision(self) -> str:
        train = getattr(getattr(self, "stage", self), "train", None)
        return train.precision if train else "fp32"


@dataclass(frozen=True)
class Job:
    root: str
    """The storage root."""
    kind: str
    """What is made: a name in the table of kinds."""
    key: str
    inputs: dict[str, str]
    settings: dict[str, Any]
    """With `inputs`, what the key was made from."""
    sources: dict[str, str]
    """The URIs of the outputs that are read."""
    config: dict[str, Any]
    """A `Spec`, as JSON."""
    compute: ComputeConfig

    @property
    def output(self) -> str:
        return output_uri(self.root, self.kind, self.key)

    def url(self, *parts: str) -> str:
        """A place in the job's own folder, which holds nothing that the output needs."""
        return storage.join(self.root, "jobs", f"{self.kind}-{self.key}", *parts)

    def manifest(self, **contents: Any) -> Manifest:
        """The manifest of the job's output, not yet committed."""
        sources = {name: storage.relative(uri, self.root) for name, uri in self.sources.items()}
        contents["details"] = contents.get("details", {}) | {"sources": sources}
        return Manifest(self.output, self.kind, self.key, self.inputs, self.settings, **contents)

    def write(self) -> str:
        storage.write_json(self.url("job.json"), dataclasses.asdict(self))
        return self.url("job.json")

    @classmethod
    def read(cls, url: str) -> "Job":
        return from_json(cls, storage.read_json(url))
