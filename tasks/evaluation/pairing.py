"""Saying whether one model is better than another. Promotion, `compare` and sweeps all ask here.

A model is its weights together with its sampling settings. A loss says nothing of those settings,
and the losses of models with different VAEs mean different things. In both cases the images that
the models draw must decide.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from models.config import SamplingConfig
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.stored_models import StoredModel
from tasks.evaluation.difference import COLLAPSE, Difference, Risks, WorseClass
from tasks.evaluation.measurement import FIRST_LOOK, SECOND_LOOK, Measurement
from tasks.evaluation.metrics.paired import Scores

LOSS = "image loss"
DISTANCE = "kernel distance"
_TOLERANCES = {LOSS: 0.01, DISTANCE: 0.1}
_CLASSES_NAMED = 3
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
    worse_classes: Sequence[WorseClass] = ()
    levels: int = 0
    """At how many noise levels their losses were taken."""

    @classmethod
    def of(cls, ours: Measurement, theirs: Measurement, risks: Risks) -> "Pairing":
        differences = []
        worse_classes = []
        for measure in measures_for(ours.model, theirs.model, ours.distances is not None):
            if measure == LOSS:
                differences.append(loss_difference(ours.losses, theirs.losses, risks, ours.levels))
                worse_classes = differences[-1].worse_classes(ours.images.classes)
            elif ours.distances and theirs.distances:
                scores = ours.distances, theirs.distances
                differences.append(Difference(DISTANCE, *scores, risks, _TOLERANCES[DISTANCE]))
        levels = ours.levels if differences[-1].measure == LOSS else 0
        return cls(theirs.label, differences, worse_classes, levels)

    @property
    def loss(self) -> Difference | None:
        return next((each for each in self.differences if each.measure == LOSS), None)

    @property
    def is_worse(self) -> bool:
        return any(each.outcome == "worse" or each.has_lost_captions for each in self.differences)

    @property
    def is_better(self) -> bool:
        return self.differences[0].outcome == "better" and not self.is_worse

    @property
    def has_collapsed(self) -> bool:
        """Whether it is far worse on some class, however it does on the whole."""
        return any(each.rise > COLLAPSE for each in self.worse_classes)

    @property
    def is_close(self) -> bool:
        """Whether a second look at their losses could change the answer."""
        is_open = self.loss is not None and self.loss.outcome in ("the same", "unsure")
        return is_open and self.levels == FIRST_LOOK.levels

    def in_words(self, images: str) -> str:
        """Say what was found. `images` says which images they were, such as "held-out images"."""
        sentences = []
        for each in self.differences:
            where = f" at {self.levels} noise levels" if each is self.loss and self.levels else ""
            sentences.append(
                f"On {len(each.ours.gains):,} {images}, its {each.measure}{where} is "
                f"{each.ours.values.mean():.4f} and that of {self.rival} is "
                f"{each.theirs.values.mean():.4f}. {_conclusion(each)}"
            )
            if each.has_lost_captions and each.outcome != "worse":
                sentences.append(
                    "But it follows their captions far less: its caption gain is "
                    f"{each.ours.gains.mean():.4f} and that of {self.rival} is "
                    f"{each.theirs.gains.mean():.4f}."
                )
        if self.worse_classes and not self.is_worse:
            named = ", ".join(
                f"{each.rise:.1%} on the {each.num_images} images of {each.name}"
                for each in self.worse_classes[:_CLASSES_NAMED]
            )
            sentences.append(f"Its loss is higher by {named}.")
            if self.has_collapsed:
                sentences.append(f"Over {COLLAPSE:.0%} counts as a collapse.")
        return " ".join(sentences)


def loss_difference(ours: Scores, theirs: Scores, risks: Risks, levels: int) -> Difference:
    """Compare losses that were taken at so many noise levels, with that look's share of risk."""
    share = dict([FIRST_LOOK, SECOND_LOOK]).get(levels, 1)
    return Difference(LOSS, ours, theirs, risks, _TOLERANCES[LOSS], share)


def _conclusion(difference: Difference) -> str:
    least, most = difference.interval
    if not math.isfinite(difference.lead):
        return "That is no number, so it is worse."
    change = f"That is {-difference.lead:+z.2%}, or between {-most:+z.2%} and {-least:+z.2%}"
    if difference.outcome == "the same":
        return f"{change}, so it is the same to within {max(-least, most):z.2%}."
    if difference.outcome == "unsure":
        return (
            f"{change}, so these are too few images to tell. About {difference.images_needed:,} "
            f"would show a gain of {difference.tolerance:.0%}."
        )
    return f"{change}, so it is {difference.outcome}."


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
