"""The settings of the train_dalle stage, and the description of its job."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from models.config import ModelError, SamplingConfig, TransformerConfig, VaeConfig
from models.tasks import TASKS
from tasks.artifacts.keys import ADDED, UNKEYED
from tasks.jobs.job import Spec
from tasks.training.config import TrainConfig

DEFAULT_PROMPTS = 10


@dataclass(frozen=True)
class TextConfig:
    tokenizer: str | None = None
    """A Hugging Face tokenizer's name, folder or file. By default one is trained on captions."""
    vocab_size: int = field(default=8192, metadata={"ge": 256})
    """The most tokens that a trained tokenizer may have."""
    max_tokens: int = field(default=128, metadata={"ge": 1})
    """Longer captions and prompts are cut to this many tokens."""
    encoder: str | None = field(default=None, metadata=ADDED)
    """Read prompts through this frozen T5, CLIP, SigLIP or sentence encoder, by name or folder."""
    encoder_noise: float = field(default=3.0, metadata={"ge": 0} | ADDED)
    """The most noise that training adds to that encoder's states, in multiples of their size. It
    teaches the model to draw for words that are only like those of its captions."""


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = field(default=None, metadata={"ge": 1})
    """Freeze the model in `init`, and train only low-rank adapters of this rank."""
    alpha: float | None = field(default=None, metadata={"gt": 0})
    """The adapters' output is scaled by `alpha / rank`. By default it is the rank."""


@dataclass(frozen=True)
class TaskWeights:
    text_to_image: float = field(default=1.0, metadata={"gt": 0})
    """Drawing a caption. Every model learns this, since previews and evaluation rest on it."""
    image_to_text: float = field(default=0.0, metadata={"ge": 0})
    """Captioning, which ranking and keeping the best of several also need."""
    super_resolution: float = field(default=0.0, metadata={"ge": 0})
    """Upscaling, to the model's size and to twice that."""
    edges_to_image: float = field(default=0.0, metadata={"ge": 0})
    """Drawing along the edges of another image."""

    def shares(self) -> dict[str, float]:
        """The tasks that are trained, and the share of examples that each gets."""
        weights = {task: weight for task, weight in asdict(self).items() if weight > 0}
        return {task: weight / sum(weights.values()) for task, weight in weights.items()}


@dataclass(frozen=True)
class RetrainConfig:
    length: float = field(default=0.2, metadata={"gt": 0})
    """The share of `dalle.train`'s length and warm-up."""
    lr: float = field(default=0.3, metadata={"gt": 0})
    """The share of its learning rate."""
    start: str | None = field(default=None, metadata=ADDED)
    """The model to fine-tune, on the whole schedule, while there is no champion."""


@dataclass(frozen=True)
class DalleSettings:
    init: str | None = field(default=None, metadata=UNKEYED)
    """Fine-tune this model, with its VAE, tokenizer and architecture in place of those set here.
    `champion` is this name's champion if there is one, and otherwise `retrain.start` or nothing.
    `hf:NAME` is a published Janus."""
    lora: LoraConfig = field(default_factory=LoraConfig, metadata=ADDED)
    """Fine-tuning with LoRA."""
    retrain: RetrainConfig = field(default_factory=RetrainConfig, metadata=UNKEYED)
    """The shorter schedule with which `init: champion` goes on."""
    tasks: TaskWeights = field(default_factory=TaskWeights)
    """What the model learns. Each example is for one task, chosen with these weights."""
    model: TransformerConfig = field(default_factory=TransformerConfig)
    """The transformer's architecture."""
    text: TextConfig = field(default_factory=TextConfig)
    """How captions become tokens."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """How the transformer is trained."""
    caption_dropout: float = field(default=0.1, metadata={"ge": 0, "lt": 1})
    """The share of images shown without their caption, which guidance needs."""
    mirror: bool = field(default=False, metadata=ADDED)
    """Show half of the images mirrored, which helps with few data: with 1,000 images of CIFAR-10,
    the held-out loss falls from 8.60 to 7.34. They are encoded twice."""
    captioning_weight: float = field(default=4.0, metadata={"gt": 0} | ADDED)
    """The weight of a caption's loss when it follows its image. More makes drawing worse."""
    text_loss_weight: float = field(default=0.125, metadata={"ge": 0})
    """The weight of predicting a caption from its own beginning, beside the image's loss."""


@dataclass(frozen=True)
class PreviewConfig:
    """Those of the `evaluate` settings that previews during training use too."""

    prompts: tuple[str, ...]
    batch_size: int


@dataclass(frozen=True)
class DalleSpec(Spec):
    KIND = "dalle"
    stage: DalleSettings
    evaluate: PreviewConfig
    sampling: SamplingConfig
    transformer: dict[str, Any]
    """The content of the bundle's `transformer.json`."""


def check_pairing(vae: VaeConfig, image_size: int, settings: DalleSettings) -> None:
    """Whether this generator can learn its tasks from this image tokenizer's codes."""
    model, grid = settings.model, image_size // vae.reduction
    if model.type == "janus" and len(settings.tasks.shares()) > 1:
        raise ModelError("Janus is tuned only to draw. Leave the other dalle.tasks at 0.")
    if model.type == "janus" and settings.text.encoder:
        raise ModelError("Janus reads prompts itself. Leave dalle.text.encoder out.")
    if model.type != "flow":
        if vae.type == "pixels":
            raise ModelError("vae.model.type=pixels needs dalle.model.type=flow.")
        if model.reduction > 1:
            raise ModelError("dalle.model.patch_size and stages need dalle.model.type=flow.")
    elif not vae.digits(3):
        raise ModelError("A flow model needs vae.model.quantizer=fsq or vae.model.type=pixels.")
    elif settings.tasks.image_to_text:
        raise ModelError("A flow model cannot caption. Set dalle.tasks.image_to_text=0.")
    elif grid % model.reduction:
        raise ModelError(
            f"dalle.model.patch_size and stages divide the side by {model.reduction}, but it has "
            f"{grid} {'pixels' if vae.type == 'pixels' else 'codes'}. Change them, or "
            "data.image_size."
        )


def vocabulary_for(
    vae: VaeConfig, image: dict[str, Any], settings: DalleSettings, text_size: int
) -> dict[str, Any]:
    """The fields of the transformer's `Vocabulary`."""
    if settings.model.split_codes and (vae.quantizer != "fsq" or len(vae.levels) < 2):
        raise ModelError("dalle.model.split_codes needs an FSQ VAE with two or more levels.")
    check_pairing(vae, image["size"], settings)
    levels = vae.digits(image["channels"])
    conditioned = any(TASKS[task].condition for task in settings.tasks.shares())
    return {
        "text_size": text_size,
        "image_size": math.prod(levels) if levels else vae.vocab_size,
        "grid": image["size"] // vae.reduction,
        "levels": levels,
        "condition_shape": [*[image["size"]] * 2, image["channels"] + 1] if conditioned else [],
    }


def provenance(settings: DalleSettings, parent: Mapping[str, Any]) -> dict[str, Any]:
    """What a generator's description says of its base and adapters, given its parent's."""
    if not (rank := settings.lora.rank):
        return {"base": parent["base"]} if "base" in parent else {}
    kept = {name: parent[name] for name in ("base", "weights") if name in parent}
    return kept | {"lora": {"rank": rank, "alpha": float(settings.lora.alpha or rank)}}
