"""The settings under `choose`, and the descriptions of the jobs that measure a checkpoint."""

from dataclasses import dataclass, field

from models.config import SamplingConfig
from tasks.jobs.job import Spec
from tasks.training.config import TrainConfig

SUBJECT = "{}"
"""Stands for the subject in a scene."""
FEWEST_HELD_OUT = 3
"""Fewer images would say nothing of a loss."""


@dataclass(frozen=True)
class ChooseConfig:
    scenes: tuple[str, ...] = (
        "{} on a beach",
        "{} in the snow",
        "{} in a forest",
        "{} on a city street at night",
    )
    """Prompts that put the subject somewhere new. `{}` stands for the trigger, or for a caption."""
    subject_class: str | None = None
    """What the subject is, such as "dog". By default, the second word of a trigger of two words."""
    seeds: int = field(default=2, metadata={"ge": 1, "le": 16})
    """Images for each prompt and checkpoint. A comparison with the champion draws four times as
    many."""
    max_steps: int = field(default=20, metadata={"ge": 1})
    """They are drawn in at most this many steps, to save time."""
    held_out_images: int = field(default=64, metadata={"ge": 0})
    """The most images behind each checkpoint's held-out loss. With 0, none is taken."""
    features: str = "facebook/dinov2-small"
    """The DINOv2 model that judges likeness."""
    clip: str = "google/siglip-base-patch16-224"
    """The SigLIP or CLIP model that judges whether an image shows its scene."""

    def __post_init__(self) -> None:
        if len(set(self.scenes)) < 2:
            raise ValueError("choose.scenes needs two different prompts, to tell them apart.")
        if lacking := [scene for scene in self.scenes if SUBJECT not in scene]:
            raise ValueError(f"Put {SUBJECT} where the subject goes in the scene {lacking[0]!r}.")

    def class_of(self, trigger: str | None) -> str | None:
        """Say what the subject is, if that is known. "sks dog" is a dog, but "Ann Lee" no Lee."""
        words = (trigger or "").split()
        is_noun = len(words) == 2 and words[1].isalpha() and words[1].islower()
        return self.subject_class or (words[1] if is_noun else None)


@dataclass(frozen=True)
class ProbeSpec(Spec):
    KIND = "probe"
    train: TrainConfig
    """Only its precision and its batch matter."""
    sampling: SamplingConfig
    prompts: list[str]
    first_seed: int
    num_seeds: int
    width: int
    height: int
    batch_size: int
    num_held_out: int
    is_untuned: bool


@dataclass(frozen=True)
class ReadingsSpec(Spec):
    KIND = "readings"
    choose: ChooseConfig
    num_probes: int
    num_prompts: int
    scene_texts: list[str]
    """What the first prompts say, in words that the judge knows."""
