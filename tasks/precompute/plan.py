"""What the two precomputing jobs settle before they read any data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from models.io.published import HubRef
from tasks.artifacts.pinning.pretrained import pin_transformers
from tasks.precompute.config import JobConfig


@dataclass(frozen=True)
class Plan(ABC):
    """A job's settings, with its models pinned."""

    KIND: ClassVar[str]
    config: JobConfig
    models: dict[str, HubRef]

    @property
    @abstractmethod
    def shard_size(self) -> int:
        """The most rows in a shard."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """What the output says of itself."""

    @property
    @abstractmethod
    def recipe(self) -> str:
        """A digest of everything but the rows that decides a shard's content."""


def pin_model(
    name: str, subfolder: str | None, classes: Mapping[str, str], config: JobConfig
) -> HubRef:
    """Pin a model so that its `identity` holds a commit, which other programs can look up.

    Pinning stays at one commit for as long as the weights and configs are the same.
    """
    model = pin_transformers(
        name, subfolder, classes, cache_dir=config.cache_dir, offline=config.offline
    )
    return model.keyed_by(model.revision)
