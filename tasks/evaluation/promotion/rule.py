"""Whether a new model deserves to be the champion."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from infra import storage
from infra.storage.manifest import digest
from infra.tracking import registry
from infra.tracking.registry import CHAMPION, Version
from tasks.artifacts.keys import keyed
from tasks.artifacts.lineage import ancestry
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.difference import Risks
from tasks.evaluation.held_out.selection import ChosenImages, unseen_images
from tasks.evaluation.held_out.training_history import TrainingHistory, history_of
from tasks.evaluation.measurement import FIRST_LOOK, Measurement, look_again, measure
from tasks.evaluation.metrics.junk import JUNK, junk_warning
from tasks.evaluation.pairing import DISTANCE, IncomparableError, Pairing, measures_for
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.promotion.gates import failed_gates, for_data, gated_metrics
from tasks.evaluation.promotion.record import Record, tags_after
from tasks.evaluation.promotion.rollbacks import rejected_ancestor
from tasks.evaluation.subject.contest import contest
from tasks.evaluation.subject.probing import Probing
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import stage_task
from tasks.training.config import TrainConfig

_FEWEST_SAMPLES = 4
"""Fewer images say next to nothing of their own noise."""
_NEW_MODEL = "the new model"


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    champion: Version | None
    """Who held that place when this was decided."""
    rules: str
    tags: Mapping[str, str] = field(default_factory=dict)
    """What later decisions need to know of this one."""


class Weighing(NamedTuple):
    promote: bool
    reason: str
    ground_lost: float = 0.0
    """As in a `Record`, were the challenger the champion."""


@dataclass(frozen=True)
class Challenger:
    model: StoredModel
    """Its weights, with the sampling settings that it is registered with."""
    shards: ShardSet
    """The data that it was trained on."""
    metrics: Mapping[str, float]
    """The figures of its evaluation."""
    train: TrainConfig
    evaluate: EvaluateConfig
    probing: Probing | None = None
    """How its checkpoints were measured, if it was chosen among several."""


@stage_task
def judge(context: Context, challenger: Challenger, config: PromoteConfig) -> Verdict:
    champion = registry.holder(context.name, CHAMPION)
    decision = _Decision(challenger, champion, context, config)
    promote, reason = decision.decide()
    if promote and champion is None and junk_warning(challenger.metrics):
        reason += f" {JUNK}."
    return Verdict(promote, reason, champion, rules_of(config, challenger), decision.tags)


def rules_of(config: PromoteConfig, challenger: Challenger) -> str:
    """Hash the settings that a user may change to have a version judged differently."""
    of_samples = [keyed(challenger.probing.config)] if challenger.probing else []
    return digest([keyed(config), challenger.evaluate.features, *of_samples])


def too_few_to_compare(num_held_out: int, config: PromoteConfig) -> str | None:
    """Warn before training, since a larger share later would hold out what was trained on."""
    if config.when != "better" or num_held_out >= config.min_samples:
        return None
    return (
        f"Comparing a version with a champion takes {config.min_samples} held-out images "
        f"(promote.min_samples), and these data have {num_held_out}. To retrain and promote "
        "unattended, add images, or raise data.eval_fraction before the first version is trained."
    )


def weigh(pairings: Iterator[Pairing], ground_lost: float = 0.0) -> Weighing:
    """Decide from a pairing on the present held-out data, and any on the champion's own.

    The challenger must be better in the first and no worse in the second, which is not asked for
    unless it is needed. `ground_lost` is that of the champion's `Record`.
    """
    present = next(pairings)
    reason = present.in_words("images that neither trained on")
    if not present.is_better or present.has_collapsed:
        return Weighing(False, reason)
    earlier = next(pairings, present)
    if earlier is not present:
        also = earlier.in_words("of the champion's own held-out images that neither trained on")
        reason += f" {also}"
    if earlier.is_worse or earlier.has_collapsed:
        return Weighing(False, reason)
    if earlier.loss is None:
        return Weighing(True, reason)
    # Every night has much the same images, so the steps add up and their noise does not.
    lead = earlier.loss.lead
    if lead < 0 and earlier.loss.interval[1] < ground_lost:
        reason += (
            f" But the champions before it have already lost {ground_lost:.2%} on the earlier "
            "data, and together that is more than noise."
        )
        return Weighing(False, reason)
    return Weighing(True, reason, max(0.0, ground_lost - lead))


@dataclass
class _Decision:
    """One decision. The gates and the comparison share the histories and the search for copies."""

    challenger: Challenger
    champion: Version | None
    context: Context
    config: PromoteConfig
    tags: dict[str, str] = field(default_factory=dict)

    def decide(self) -> tuple[bool, str]:
        champion = self.champion
        config = self.config
        model = self.challenger.model.uri
        if champion and (rejected := rejected_ancestor(model, champion, self.context.root)):
            return False, (
                f"It descends from {rejected.uri}, which a person rolled back. To lift that, "
                "promote either of them with `tessera models promote`."
            )
        if config.when != "better":
            return config.when == "always", f"promote.when is {config.when}."
        # The evaluation's own figures are those that people see, so they must pass in any case.
        failures = failed_gates(self.challenger.metrics, self._gates)
        failures = failures or self._failed_on_unseen_images()
        if failures:
            return False, " ".join(failures)
        if champion is None:
            return True, "It is the first version to pass the gates."
        record = Record.of(champion)
        risks = Risks.of(config.margin, record.num_tries)
        try:
            found = self._compare(champion, risks, record.ground_lost)
        except IncomparableError as why:
            return False, f"It cannot be compared fairly with {champion.uri}. {why}"
        self.tags = tags_after(champion, found.ground_lost)
        return found.promote, found.reason

    def _compare(self, champion: Version, risks: Risks, ground_lost: float) -> Weighing:
        probing = self.challenger.probing
        if probing is None or len(self._new_to_both) >= self.config.min_samples:
            return weigh(self._pairings(champion, risks), ground_lost)
        rival = find_model(champion.uri)
        return Weighing(*contest(probing, self.challenger.model, rival, risks), ground_lost)

    @functools.cached_property
    def _gates(self) -> PromoteConfig:
        """A champion that uses its captions is not replaced by a model of data that lost them."""
        has_gain = self.champion and registry.evaluation(self.champion)[0].get("caption_gain")
        if has_gain and "caption_gain" in self.challenger.metrics:
            return self.config
        return for_data(self.config, self.challenger.shards)

    @functools.cached_property
    def _histories(self) -> list[TrainingHistory]:
        """The challenger's history, and then the champion's if there is one."""
        models = [self.challenger.model, self.champion]
        return [history_of(each.uri, self.context.root) for each in models if each]

    @functools.cached_property
    def _new_to_both(self) -> ChosenImages:
        return unseen_images(self.challenger.shards, self._histories)

    def _new_to_the_challenger(self) -> ChosenImages:
        """Choose the gates' images. A search of their own is needed only beside a stranger."""
        shards = self.challenger.shards
        if self.champion is None:
            return self._new_to_both
        ours, theirs = self._histories
        # The challenger has seen all that an ancestor has, or a model of the same images alone.
        has_same_images = theirs.shards and theirs.shards.pixels_digest == shards.pixels_digest
        if has_same_images and not len(theirs.removed_image_ids):
            return self._new_to_both
        lineage = ancestry(self.challenger.model.uri, self.context.root)
        if any(each.model == self.champion.uri for each in lineage):
            return self._new_to_both
        return unseen_images(shards, [ours])

    def _failed_on_unseen_images(self) -> list[str]:
        """Measure the model anew for the gates, if they cannot rely on its evaluation.

        That is so if the model has seen some of the held-out images or their copies, or if a gated
        metric has no standard error.
        """
        challenger = self.challenger
        gated = gated_metrics(self._gates)
        if (self.config.allow_junk and not gated) or not challenger.shards.shards("eval"):
            return []
        unseen = self._new_to_the_challenger()
        num_held_out = len(unseen) + unseen.num_left_out
        has_errors = all(f"{name}_error" in challenger.metrics for name in gated)
        if not unseen.num_left_out and (has_errors or num_held_out < _FEWEST_SAMPLES):
            return []
        if len(unseen) < _FEWEST_SAMPLES:
            return [
                f"Only {len(unseen)} of the {num_held_out} held-out images are new to it, which is "
                "too few for the gates. Add data, or decide yourself with `tessera models promote`."
            ]
        found = self._measure(_NEW_MODEL, challenger.model, unseen, gated)
        return failed_gates({**challenger.metrics, **found.metrics}, self._gates)

    def _pairings(self, champion: Version, risks: Risks) -> Iterator[Pairing]:
        challenger = self.challenger
        rival = find_model(champion.uri)
        measures = measures_for(challenger.model, rival, bool(challenger.evaluate.features))
        wanted = ["frechet_distance"] if DISTANCE in measures else []
        for images in self._held_out_sets(champion):
            ours = self._measure(_NEW_MODEL, challenger.model, images, wanted)
            theirs = self._measure(champion.uri, rival, images, wanted)
            if Pairing.of(ours, theirs, risks).is_close:
                ours = look_again(ours, challenger.train, self.context)
                theirs = look_again(theirs, challenger.train, self.context)
            yield Pairing.of(ours, theirs, risks)

    def _measure(
        self, label: str, model: StoredModel, images: ChosenImages, metrics: list[str]
    ) -> Measurement:
        """Measure with no sheet, no further tasks, and only the judges that `metrics` need."""
        config = self.challenger.evaluate
        evaluate = replace(
            config,
            prompts=(),
            task_samples=0,
            features=config.features if "frechet_distance" in metrics else None,
            clip=config.clip if "clip_score" in metrics else None,
            inception=False,
        )
        train = self.challenger.train
        return measure(label, model, images, train, evaluate, self.context, FIRST_LOOK.levels)

    def _held_out_sets(self, champion: Version) -> list[ChosenImages]:
        """Choose the images to compare on: the challenger's, and then the champion's if need be."""
        config = self.config
        context = self.context
        ours, theirs = self._histories
        # An untraceable model from which both descend favours neither. What a published model saw
        # is never known, and its images are taken to be other than the user's.
        if lost := sorted(each for each in ours.unknown ^ theirs.unknown if not is_published(each)):
            raise IncomparableError(f"What {lost[0]} was trained on can no longer be found.")
        present = self._new_to_both
        if len(present) < config.min_samples:
            raise IncomparableError(
                f"Only {len(present)} held-out images are new to both, and promote.min_samples is "
                f"{config.min_samples}. Add data, or decide yourself with `tessera models promote`."
            )
        # If the champion's own data are lost, its history has those of an ancestor.
        own = None if champion.uri in theirs.unknown else theirs.shards
        is_same = own is not None and own.captions_digest == self.challenger.shards.captions_digest
        if config.accept_data_change or is_same:
            return [present]
        is_remote = context.target.compute.target == "tpu" and not storage.is_local(context.root)
        if own is None or (is_remote and storage.is_local(own.manifest.uri)):
            raise IncomparableError("The champion's own held-out data are not in the storage.")
        earlier = unseen_images(own, self._histories)
        if len(earlier) < _FEWEST_SAMPLES:
            raise IncomparableError(
                f"Only {len(earlier)} of the champion's own held-out images are new to both."
            )
        return [present, earlier]
