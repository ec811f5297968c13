"""The settings under `evaluate`, and the descriptions of the jobs that measure a model."""

from dataclasses import dataclass, field

from models.config import SamplingConfig
from models.request import MAX_IMAGES_PER_QUERY
from tasks.artifacts.keys import UNKEYED
from tasks.jobs.job import Spec
from tasks.training.config import TrainConfig


@dataclass(frozen=True)
class EvaluateConfig:
    prompts: tuple[str, ...] = ()
    """Prompts for previews and the sample sheet. By default, some held-out captions."""
    num_prompts: int = field(default=10, metadata={"ge": 1})
    """How many held-out captions are drawn when `prompts` is empty."""
    preview_samples: int = field(default=2, metadata={"ge": 1} | UNKEYED)
    """Images for each prompt in a preview during training."""
    samples_per_prompt: int = field(default=8, metadata={"ge": 1, "le": MAX_IMAGES_PER_QUERY})
    """Images for each prompt on the sample sheet."""
    batch_size: int = field(default=32, metadata={"ge": 1} | UNKEYED)
    """Images that are drawn at once, for the sheet and for previews."""
    max_samples: int = field(default=2048, metadata={"ge": 1})
    """Held-out samples behind the transformer's final losses."""
    task_samples: int = field(default=64, metadata={"ge": 1})
    """Held-out samples behind the metrics for captions, upscaling and edges."""
    features: str | None = field(default=None, metadata=UNKEYED)
    """A DINOv2 model, such as facebook/dinov2-small, for Fréchet and kernel distances."""
    feature_size: int = field(default=224, metadata={"ge": 14} | UNKEYED)
    """The side at which it sees images. For small ones, 112 is four times as quick."""
    clip: str | None = field(default=None, metadata=UNKEYED)
    """A CLIP or SigLIP model, such as google/siglip-base-patch16-224, for `clip_score`."""
    inception: bool = field(default=False, metadata=UNKEYED)
    """Also report the standard FID on Inception's features. It needs the `inception` extra."""
    guidances: tuple[float, ...] = field(default=(), metadata=UNKEYED)
    """Try each as `sampling.guidance`, and register the model with the one whose samples have the
    lowest kernel distance from held-out images. It needs `features`."""
    scored_samples: int = field(default=2048, metadata={"ge": 8} | UNKEYED)
    """Held-out samples, and images drawn for their captions, that those judges are given."""

    @property
    def is_scored(self) -> bool:
        """Whether any pretrained model judges its images."""
        return bool(self.features or self.clip or self.inception)


@dataclass(frozen=True)
class SamplesSpec(Spec):
    KIND = "samples"
    train: TrainConfig
    """Only its precision and its batch matter."""
    samples: list[list[int]]
    sampling: SamplingConfig
    batch_size: int


@dataclass(frozen=True)
class ScoresSpec(Spec):
    KIND = "scores"
    VERSION = 2
    evaluate: EvaluateConfig


@dataclass(frozen=True)
class MeasurementSpec(Spec):
    KIND = "measurement"
    VERSION = 2
    train: TrainConfig
    """Only its precision and its batch matter."""
    evaluate: EvaluateConfig
    sampling: SamplingConfig
    samples: list[list[int]]
    """The (shard, row) of each image in `split`."""
    captions: list[str]
    num_scored: int
    """How many of these it draws for pretrained models to judge."""
    levels: int = 0
    """If there are any, an image's loss is its mean at this many fixed noise levels."""
    split: str = "eval"
