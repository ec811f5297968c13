"""The settings of the train_vae stage, and the description of its job."""

from dataclasses import dataclass, field

from models.config import LossConfig, VaeConfig
from models.spec import autoencoder_kind
from tasks.artifacts.keys import UNKEYED
from tasks.jobs.job import Spec
from tasks.training.config import TrainConfig


@dataclass(frozen=True)
class VaeSettings:
    reuse: str | None = None
    """Train no VAE, and take that of a registry version (`models:/NAME/3`), a URL, or a published
    model (`hf:NAME#SUBFOLDER`), whose latents may be codes or continuous."""
    pixel_range: tuple[int, int] | None = None
    """Black and white as a published VQModel takes them: [-1, 1], or [0, 1] for aMUSEd's."""
    source: str | None = field(default=None, metadata=UNKEYED)
    """Train the VAE on these images instead of `data.source`."""
    eval_source: str | None = field(default=None, metadata=UNKEYED)
    """With `source`, the VAE's held-out images."""
    storage: str | None = field(default=None, metadata=UNKEYED)
    """Train the VAE, or find it trained, under this storage root instead of the run's."""
    model: VaeConfig = field(default_factory=VaeConfig)
    """The VAE's architecture."""
    loss: LossConfig = field(default_factory=LossConfig)
    """Losses beside squared error, without which photographs come back blurred."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """How the VAE is trained."""
    min_code_usage: float = field(default=0.05, metadata={"ge": 0, "le": 1} | UNKEYED)
    """Stop before the generator if held-out images use a smaller share of the codes, if the
    latents are codes."""

    @property
    def is_trained(self) -> bool:
        return not self.reuse and autoencoder_kind(self.model.type).is_trained


@dataclass(frozen=True)
class VaeSpec(Spec):
    KIND = "vae"
    SPLITS_LAYERS = False
    stage: VaeSettings
