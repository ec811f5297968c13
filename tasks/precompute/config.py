"""The settings of the two precomputing jobs."""

from dataclasses import dataclass
from typing import Literal

from infra.errors import UserError

DEFAULT_T5 = "google/t5-v1_1-xxl"
DEFAULT_CLIP = "stabilityai/stable-diffusion-xl-base-1.0"
DEFAULT_EMBEDDER = "google/siglip-base-patch16-224"


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    caption_column: str | None = None
    """The column with the caption. Usual names are found without it."""

    image_column: str | None = None
    """The column with the image, its path or its URL. Usual names are found without it."""

    caption_template: str | None = None
    """A caption made of columns: "{colour} {title}"."""

    max_reject_rate: float = 0.1
    """The job fails if a larger share of what it read is unusable."""

    skip_unreachable: bool = False
    """Reject an image URL whose server keeps failing, instead of stopping."""

    precision: Literal["float32", "bfloat16"] = "float32"
    """What the encoders compute in. Never float16, in which T5 overflows."""

    shard_size: int | None = None
    """The most samples in a shard, which is also the work that an interruption can cost."""

    workers: int | None = None
    """Processes. By default one for each GPU, or for every four cores as memory allows."""

    cache_dir: str | None = None
    """Where downloaded models are kept. By default, Hugging Face's own cache."""

    offline: bool = False
    """Use only models that are already on this machine."""

    def __post_init__(self) -> None:
        self._check_choice("precision", "float32", "bfloat16")
        self._check_positive("shard_size", "workers")
        if not 0 <= self.max_reject_rate <= 1:
            raise UserError(f"max_reject_rate is {self.max_reject_rate}. Give a share from 0 to 1.")

    def _check_choice(self, name: str, *allowed: str) -> None:
        if (value := getattr(self, name)) not in allowed:
            raise UserError(f"{name} is {value!r}. Use {' or '.join(allowed)}.")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"{name} is {value}. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class LatentsConfig(JobConfig):
    t5: str | None = None
    """A T5 model's name or folder. Naming one encoder runs it alone; naming none runs both."""

    t5_subfolder: str | None = None
    t5_length: int = 512

    clip: str | None = None
    """The name or folder of a CLIP model, or of a pipeline with a `text_encoder` folder."""

    clip_subfolder: str | None = None
    clip_length: int | None = None
    """By default, as many positions as the model has: 77 in every released CLIP."""

    subdirs: tuple[str, ...] = ()
    """The subdirectories of the source to read. By default, all of it."""

    dtype: Literal["float16", "float32"] = "float16"
    """What latents are stored as."""

    prefix: str = ""
    """Put before each new column's name, such as "caption_"."""

    zero_padding: bool = False
    """Store zeros at padded positions and skip computing them."""

    compression: str | None = "zstd"
    """br, bz2, gz, snappy or zstd, with an optional level, as in zstd:7."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("dtype", "float16", "float32")
        self._check_positive("t5_length", "clip_length")

    @property
    def encoders(self) -> dict[str, tuple[str, str | None]]:
        """The name and subfolder of each encoder to run."""
        names = {"t5": self.t5, "clip": self.clip}
        if not any(names.values()):
            names = {"t5": DEFAULT_T5, "clip": DEFAULT_CLIP}
        subfolders = {"t5": self.t5_subfolder, "clip": self.clip_subfolder}
        return {kind: (name, subfolders[kind]) for kind, name in names.items() if name}


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(JobConfig):
    model: str = DEFAULT_EMBEDDER
    """The name or folder of a CLIP or SigLIP model."""

    subfolder: str | None = None

    fit: Literal["crop", "pad"] = "crop"
    """Make an image square by cropping its middle, or by padding it."""

    background: tuple[int, int, int] = (255, 255, 255)
    """The red, green and blue, up to 255, behind transparency and in padding."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("fit", "crop", "pad")
        if len(self.background) != 3 or not all(0 <= each <= 255 for each in self.background):
            raise UserError(f"background is {self.background}. Give three numbers up to 255.")
