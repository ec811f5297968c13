"""The settings of the train_dalle stage, and the description of its job."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from infra.images import ImagePolicy, Shape
from models.config import GeneratorConfig, SamplingConfig
from models.generators import family_named
from models.spec import AutoencoderSpec, ModelSpec, Reference
from tasks.artifacts.keys import UNKEYED
from tasks.evaluation.config import EvaluateConfig
from tasks.jobs.job import Spec
from tasks.training.config import TrainConfig


@dataclass(frozen=True)
class TextConfig:
    tokenizer: str | None = None
    """A Hugging Face tokenizer's name, folder or file. By default one is trained on captions."""
    vocab_size: int = field(default=8192, metadata={"ge": 256})
    """The most tokens that a trained tokenizer may have."""
    max_tokens: int = field(default=128, metadata={"ge": 1})
    """Longer captions and prompts are cut to this many tokens."""
    encoder: str | None = None
    """Read prompts through this frozen T5, CLIP, SigLIP or sentence encoder, by name or folder."""
    encoder_noise: float = field(default=3.0, metadata={"ge": 0})
    """The most noise that training adds to that encoder's states, in multiples of their size. It
    teaches the model to draw for words that are only like those of its captions."""


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = field(default=None, metadata={"ge": 1})
    """Freeze the model in `init`, and train only low-rank adapters of this rank."""
    alpha: float | None = field(default=None, metadata={"gt": 0})
    """The adapters' output is scaled by `alpha / rank`. By default it is the rank."""
    checkpoints: int = field(default=1, metadata={"ge": 1, "le": 20})
    """Keep the adapters from this many points of the run, and [choose](subject.md) among them."""

    @property
    def milestones(self) -> list[float]:
        """The shares of the run at which adapters are kept, besides at its end.

        Each is three fifths of the next, since a model changes most in its first steps.
        """
        return [0.6**power for power in range(1, self.checkpoints)] if self.rank else []


@dataclass(frozen=True)
class PriorConfig:
    images: int = field(default=0, metadata={"ge": 0})
    """How many class images the base draws. Every other step then trains on those."""
    prompt: str | None = None
    """What it draws them for. By default, "a photo of a" and `choose.subject_class`."""
    weight: float = field(default=1.0, metadata={"gt": 0, "le": 1})
    """How much such a step counts."""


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
        """Return the tasks that are trained, with the share of examples that each gets."""
        weights = {task: weight for task, weight in asdict(self).items() if weight > 0}
        return {task: weight / sum(weights.values()) for task, weight in weights.items()}


@dataclass(frozen=True)
class RetrainConfig:
    length: float = field(default=0.2, metadata={"gt": 0})
    """The share of `dalle.train`'s length and warm-up."""
    lr: float = field(default=0.3, metadata={"gt": 0})
    """The share of its learning rate."""
    start: str | None = None
    """The model to fine-tune, on the whole schedule, while there is no champion."""


@dataclass(frozen=True)
class DalleSettings:
    init: str | None = field(default=None, metadata=UNKEYED)
    """Fine-tune this model, with its VAE, tokenizer and architecture in place of those set here.
    `champion` is this name's champion if there is one, and otherwise `retrain.start` or nothing.
    `hf:NAME` is a published Janus or [pipeline](lora.md)."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    """Fine-tuning with LoRA."""
    prior: PriorConfig = field(default_factory=PriorConfig)
    """Prior preservation, which keeps every dog from becoming the dog that is learned."""
    retrain: RetrainConfig = field(default_factory=RetrainConfig, metadata=UNKEYED)
    """The shorter schedule with which `init: champion` goes on."""
    tasks: TaskWeights = field(default_factory=TaskWeights)
    """What the model learns. Each example is for one task, chosen with these weights."""
    model: GeneratorConfig = field(default_factory=family_named(GeneratorConfig.type).config_class)
    """The generator's architecture. Each `type` has settings of its own."""
    text: TextConfig = field(default_factory=TextConfig)
    """How captions become tokens."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """How the generator is trained."""
    caption_dropout: float = field(default=0.1, metadata={"ge": 0, "lt": 1})
    """The least share of images shown without their caption, which guidance needs. Captioning
    examples count towards it, so it has no effect while their share is at least as large."""
    mirror: bool = False
    """Show half of the images mirrored, which helps with few data. They are encoded twice."""
    every_image: bool = False
    """Hold out no images but those that you set aside yourself. Without any, the model has no
    held-out figures."""
    masked_loss: bool = False
    """Weight a pipeline's loss by each image's [mask](lora.md#masks), if it has one."""
    unmasked_weight: float = field(default=0.1, metadata={"gt": 0, "le": 1})
    """How much a place counts where the mask is black, beside one where it is white."""
    captioning_weight: float = field(default=4.0, metadata={"gt": 0})
    """The weight of a caption's loss when it follows its image. More makes drawing worse."""
    text_loss_weight: float = field(default=0.125, metadata={"ge": 0})
    """The weight of predicting a caption from its own beginning, beside the image's loss."""


@dataclass(frozen=True)
class PreviewConfig:
    """Those of the `evaluate` settings that previews during training use too."""

    prompts: tuple[str, ...]
    batch_size: int
    num_prompts: int = EvaluateConfig.num_prompts
    preview_samples: int = EvaluateConfig.preview_samples

    @classmethod
    def of(cls, config: EvaluateConfig) -> "PreviewConfig":
        return cls(config.prompts, config.batch_size, config.num_prompts, config.preview_samples)


@dataclass(frozen=True)
class DalleSpec(Spec):
    KIND = "dalle"
    stage: DalleSettings
    evaluate: PreviewConfig
    sampling: SamplingConfig
    transformer: dict[str, Any]
    """The generator's part of its `ModelSpec`, as JSON."""


@dataclass(frozen=True)
class ClassImagesSpec(Spec):
    KIND = "class_images"
    train: TrainConfig
    """Only its precision matters."""
    sampling: SamplingConfig
    prompt: str
    count: int
    rows: int
    columns: int
    batch_size: int


def model_spec(
    settings: DalleSettings,
    autoencoder: AutoencoderSpec,
    parent: ModelSpec | None = None,
    text_encoder: Reference | None = None,
    buckets: Sequence[Shape] | None = None,
) -> ModelSpec:
    """Describe the model that these settings train, with its captions taken at their limits.

    `settings.model` must already be that of the parent, if there is one. `buckets` are those of the
    training data, the fullest first. Until the data are known, it may need any.
    """
    rank = settings.lora.rank
    policy = ImagePolicy(**autoencoder.image)
    buckets = policy.buckets if buckets is None else buckets
    if parent and parent.family.size_multiple:  # It knows every shape already.
        buckets = [*buckets, *policy.buckets]
    elif parent and parent.buckets:  # It keeps the shapes that it has learned, if it keeps buckets.
        buckets = [*buckets, *parent.buckets] if buckets else [policy.shape[:2]]
    lora = None
    if rank:  # A parent's adapters may be on other layers than the usual.
        inherited = parent.lora if parent else None
        lora = {**(inherited or {}), "rank": rank, "alpha": float(settings.lora.alpha or rank)}
    return ModelSpec(
        autoencoder,
        settings.model,
        text_size=parent.text_size if parent else settings.text.vocab_size,
        max_text_tokens=settings.text.max_tokens,
        longest_caption=settings.text.max_tokens,
        tasks=tuple(settings.tasks.shares()),
        text_encoder=text_encoder,
        base=parent.base if parent else None,
        has_base_weights=bool(rank and parent and parent.has_base_weights),
        lora=lora,
        buckets=tuple(dict.fromkeys(buckets)),
        trigger=parent.trigger if parent else None,
    )
