"""Whether a new model deserves to be the champion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from infra import storage
from infra.storage.manifest import digest
from infra.tracking import registry
from infra.tracking.registry import CHAMPION, Version
from tasks.artifacts.keys import keyed
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.held_out.selection import HeldOutImages, unseen_images
from tasks.evaluation.held_out.training_history import history_of
from tasks.evaluation.measurement import Measurement, measure
from tasks.evaluation.metrics.junk import JUNK, junk_warning
from tasks.evaluation.pairing import DISTANCE, IncomparableError, Pairing, measures_for
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.promotion.gates import failed_gates, gated_metrics
from tasks.evaluation.promotion.rollbacks import rejected_ancestor
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import stage_task
from tasks.training.config import TrainConfig

_FEWEST_SAMPLES = 4
"""A kernel distance needs two blocks of two for its standard error."""
_NEW_MODEL = "the new model"


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    champion: Version | None
    """Who held that place when this was decided."""
    rules: str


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


@stage_task
def judge(context: Context, challenger: Challenger, config: PromoteConfig) -> Verdict:
    champion = registry.holder(context.name, CHAMPION)
    promote, reason = _decide(champion, challenger, context, config)
    if promote and champion is None and junk_warning(challenger.metrics):
        reason += f" {JUNK}."
    return Verdict(promote, reason, champion, rules_of(config, challenger.evaluate))


def rules_of(config: PromoteConfig, evaluate: EvaluateConfig) -> str:
    """Hash the settings that a user may change to have a version judged differently."""
    return digest([keyed(config), evaluate.features])


def too_few_to_compare(num_held_out: int, config: PromoteConfig) -> str | None:
    """Warn before training, since a larger share later would hold out what was trained on."""
    if config.when != "better" or num_held_out >= config.min_samples:
        return None
    return (
        f"With {num_held_out} images held out and promote.min_samples={config.min_samples}, no "
        "version can be compared with a champion. To retrain and promote unattended, raise "
        "data.eval_fraction before the first version is trained."
    )


def weigh(pairings: Iterator[Pairing]) -> tuple[bool, str]:
    """Decide from a pairing on the present held-out data, and any on the champion's own.

    The challenger must be better in the first and no worse in the second, which is not asked for
    unless it is needed.
    """
    present = next(pairings)
    reason = present.in_words("images that neither trained on")
    if not present.is_better:
        return False, reason
    earlier = next(pairings, None)
    if earlier is None:
        return True, reason
    also = earlier.in_words("of the champion's own held-out images that neither trained on")
    return not earlier.is_worse, f"{reason} {also}"


def _decide(
    champion: Version | None, challenger: Challenger, context: Context, config: PromoteConfig
) -> tuple[bool, str]:
    if champion and (rejected := rejected_ancestor(challenger.model.uri, champion, context.root)):
        return False, (
            f"It descends from {rejected.uri}, which a person rolled back. To lift that, promote "
            "either of them with `tessera models promote`."
        )
    if config.when != "better":
        return config.when == "always", f"promote.when is {config.when}."
    # The evaluation's own figures are those that people see, so they must pass in any case.
    failures = failed_gates(challenger.metrics, config)
    failures = failures or _failed_on_unseen_images(challenger, context, config)
    if failures:
        return False, " ".join(failures)
    if champion is None:
        return True, "It is the first version to pass the gates."
    try:
        return weigh(_pairings(champion, challenger, context, config))
    except IncomparableError as why:
        return False, f"It cannot be compared fairly with {champion.uri}. {why}"


def _failed_on_unseen_images(
    challenger: Challenger, context: Context, config: PromoteConfig
) -> list[str]:
    """Measure the model anew for the gates, if they cannot rely on its evaluation.

    That is so if the model has seen some of the held-out images or their copies, or if a gated
    metric has no standard error.
    """
    gated = gated_metrics(config)
    if config.allow_junk and not gated:
        return []
    unseen = unseen_images(challenger.shards, [history_of(challenger.model.uri, context.root)])
    num_held_out = len(unseen) + unseen.num_left_out
    has_errors = all(f"{name}_error" in challenger.metrics for name in gated)
    if not unseen.num_left_out and (has_errors or num_held_out < _FEWEST_SAMPLES):
        return []
    if len(unseen) < _FEWEST_SAMPLES:
        return [
            f"Only {len(unseen)} of the {num_held_out} held-out images are new to it, which is too "
            "few for the gates. Add data, or decide yourself with `tessera models promote`."
        ]
    evaluate = _without_extras(
        challenger.evaluate, features="frechet_distance" in gated, clip="clip_score" in gated
    )
    found = measure(_NEW_MODEL, challenger.model, unseen, challenger.train, evaluate, context)
    return failed_gates({**challenger.metrics, **found.metrics}, config)


def _pairings(
    champion: Version, challenger: Challenger, context: Context, config: PromoteConfig
) -> Iterator[Pairing]:
    rival = find_model(champion.uri)
    measures = measures_for(challenger.model, rival, bool(challenger.evaluate.features))
    evaluate = _without_extras(challenger.evaluate, features=DISTANCE in measures, clip=False)

    def measured(label: str, model: StoredModel, images: HeldOutImages) -> Measurement:
        return measure(label, model, images, challenger.train, evaluate, context)

    for images in _held_out_sets(champion, challenger, context, config):
        ours = measured(_NEW_MODEL, challenger.model, images)
        theirs = measured(champion.uri, rival, images)
        yield Pairing.of(ours, theirs, config.margin)


def _without_extras(config: EvaluateConfig, features: bool, clip: bool) -> EvaluateConfig:
    """Return settings for a measurement with no sheet, no further tasks and only these judges."""
    return replace(
        config,
        prompts=(),
        task_samples=0,
        features=config.features if features else None,
        clip=config.clip if clip else None,
        inception=False,
    )


def _held_out_sets(
    champion: Version, challenger: Challenger, context: Context, config: PromoteConfig
) -> list[HeldOutImages]:
    """Choose the images to compare on: the challenger's, and then the champion's if need be."""
    theirs = history_of(champion.uri, context.root)
    ours = history_of(challenger.model.uri, context.root)
    # An untraceable model from which both descend favours neither. What a published model saw is
    # never known, and its images are taken to be other than the user's.
    if lost := sorted(each for each in ours.unknown ^ theirs.unknown if not is_published(each)):
        raise IncomparableError(f"What {lost[0]} was trained on can no longer be found.")
    present = unseen_images(challenger.shards, [ours, theirs])
    if len(present) < config.min_samples:
        raise IncomparableError(
            f"Only {len(present)} held-out images are new to both, and promote.min_samples is "
            f"{config.min_samples}. Add data, or decide yourself with `tessera models promote`."
        )
    # If the champion's own data are lost, its history has those of an ancestor.
    own = None if champion.uri in theirs.unknown else theirs.shards
    is_same = own is not None and own.captions_digest == challenger.shards.captions_digest
    if config.accept_data_change or is_same:
        return [present]
    is_remote = context.target.compute.target == "tpu" and not storage.is_local(context.root)
    if own is None or (is_remote and storage.is_local(own.manifest.uri)):
        raise IncomparableError("The champion's own held-out data are not in the storage.")
    earlier = unseen_images(own, [ours, theirs])
    if len(earlier) < _FEWEST_SAMPLES:
        raise IncomparableError(
            f"Only {len(earlier)} of the champion's own held-out images are new to both."
        )
    return [present, earlier]
