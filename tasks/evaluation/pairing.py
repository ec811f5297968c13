"""Saying whether one model is better than another. Promotion, `compare` and sweeps all ask here.

A model is its weights together with its sampling settings. A loss says nothing of those settings,
and the losses of models with different VAEs mean different things. In both cases the images that
the models draw must decide.
"""

from dataclasses import asdict, dataclass

from models.config import SamplingConfig
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.stored_models import StoredModel
from tasks.evaluation.measurement import Measurement
from tasks.evaluation.metrics.paired import Difference

LOSS = "image loss"
DISTANCE = "kernel distance"
_TO_COMPARE_SAMPLES = (
    "To compare the images that they draw, run again with --set "
    "evaluate.features=facebook/dinov2-small, which trains nothing again."
)


class IncomparableError(Exception):
    """Two models cannot be compared fairly. The message says why, in whole sentences."""


def measures_for(ours: StoredModel, theirs: StoredModel, has_features: bool) -> list[str]:
    """Choose the measures to compare two models on. The first decides, and another may veto."""
    if ours.policy != theirs.policy:
        raise IncomparableError("Their images have another size, fit or background.")
    if why := _why_losses_differ(ours, theirs):
        measures = [DISTANCE]
    elif why := _how_sampling_differs(ours, theirs):
        measures = [DISTANCE] if _digest(ours) == _digest(theirs) else [DISTANCE, LOSS]
    else:
        return [LOSS]
    if not has_features:
        raise IncomparableError(f"{why} {_TO_COMPARE_SAMPLES}")
    return measures


@dataclass(frozen=True)
class Pairing:
    """Two models that were measured on the same images."""

    rival: str
    """The label of the second model."""
    differences: list[Difference]
    """One for each of `measures_for`."""

    @classmethod
    def of(cls, ours: Measurement, theirs: Measurement, margin: float) -> "Pairing":
        differences = []
        for measure in measures_for(ours.model, theirs.model, ours.distances is not None):
            if measure == LOSS:
                differences.append(Difference(LOSS, ours.losses, theirs.losses, margin))
            elif ours.distances and theirs.distances:
                differences.append(Difference(DISTANCE, ours.distances, theirs.distances, margin))
        return cls(theirs.label, differences)

    @property
    def is_worse(self) -> bool:
        return any(each.is_worse or each.has_lost_captions for each in self.differences)

    @property
    def is_better(self) -> bool:
        return self.differences[0].is_better and not self.is_worse

    def in_words(self, images: str) -> str:
        """Say what was found. `images` says which images they were, such as "held-out images"."""
        sentences = []
        for each in self.differences:
            how = "better" if each.is_better else "worse" if each.is_worse else "no different"
            sentences.append(
                f"On {len(each.ours.gains):,} {images}, its {each.measure} is "
                f"{each.ours.values.mean():.4f} and that of {self.rival} is "
                f"{each.theirs.values.mean():.4f}. With {each.noise:.4f} allowed for noise, it is "
                f"{how}."
            )
            if each.has_lost_captions and not each.is_worse:
                sentences.append(
                    "But it follows their captions far less: its caption gain is "
                    f"{each.ours.gains.mean():.4f} and that of {self.rival} is "
                    f"{each.theirs.gains.mean():.4f}."
                )
        return " ".join(sentences)


def _why_losses_differ(ours: StoredModel, theirs: StoredModel) -> str | None:
    if ours.spec.family.loss_id != theirs.spec.family.loss_id:
        return "They are different kinds of generator, so their losses mean different things."
    if _digest(ours, "vae") != _digest(theirs, "vae"):
        return "They have different VAEs, so their losses mean different things."
    return None


def _how_sampling_differs(ours: StoredModel, theirs: StoredModel) -> str | None:
    our_settings = asdict(SamplingConfig(**ours.sampling))
    their_settings = asdict(SamplingConfig(**theirs.sampling))
    changes = [
        f"sampling.{name} is {value:g} against {their_settings[name]:g}"
        for name, value in our_settings.items()
        if value != their_settings[name] and name in ours.spec.family.sampling_settings
    ]
    if not changes:
        return None
    return f"They draw with different settings ({', '.join(changes)}), which no loss can judge."


def _digest(model: StoredModel, *parts: str) -> str:
    return content_digest(select(model.files, *parts))
