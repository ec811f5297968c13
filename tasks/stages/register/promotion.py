"""Whether a new model deserves to be the champion."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from infra import storage
from infra.storage.manifest import File, Manifest, digest
from infra.tracking import registry
from infra.tracking.registry import CHAMPION, Version
from models.config import SamplingConfig, TransformerConfig
from tasks.artifacts.bundles import content_digest, select, vae_digest
from tasks.artifacts.keys import keyed
from tasks.artifacts.lineage import ancestry
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import find_model
from tasks.jobs.launch import Context, run_job
from tasks.metrics.junk import JUNK, junk_warning
from tasks.metrics.paired import MIN_GAIN_KEPT
from tasks.stages.base import stage_task
from tasks.stages.evaluate.config import EvaluateConfig
from tasks.stages.evaluate.scoring import Scoring
from tasks.stages.register.config import ComparisonSpec, PromoteConfig
from tasks.stages.register.exposure import exposure_of
from tasks.stages.register.matching import unseen_samples
from tasks.stages.train_dalle.config import DalleSettings
from tasks.training.shuffle import spread

_FEWEST_SAMPLES = 4
"""A kernel distance needs two blocks of two for its standard error."""
_GATES = (
    "min_caption_gain",
    "min_psnr",
    "max_image_loss",
    "max_frechet_distance",
    "min_clip_score",
)


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    champion: Version | None
    """Who held that place when this was decided."""
    rules: str


@dataclass(frozen=True)
class Challenger:
    dalle: Manifest
    tokens: Manifest
    metrics: Mapping[str, float]
    """Its evaluation's."""
    settings: DalleSettings
    evaluate: EvaluateConfig
    sampling: SamplingConfig


@stage_task
def judge(context: Context, challenger: Challenger, config: PromoteConfig) -> Verdict:
    champion = registry.holder(context.name, CHAMPION)
    if config.when != "better":
        promote, reason = config.when == "always", f"promote.when is {config.when}."
    elif failures := failed_gates(_with_errors(challenger, context), config):
        promote, reason = False, " ".join(failures)
    elif champion is None:
        promote, reason = True, "It is the first version to pass the gates."
    else:
        promote, reason = _against(champion, challenger, context, config)
    if champion is None and junk_warning(challenger.metrics):
        reason += f" {JUNK}."
    return Verdict(promote, reason, champion, rules_of(config, challenger.evaluate))


def rules_of(config: PromoteConfig, evaluate: EvaluateConfig) -> str:
    """A digest of the settings that a user may change to have a version judged differently."""
    return digest([keyed(config), evaluate.features])


def too_few_to_compare(num_held_out: int, config: PromoteConfig) -> str | None:
    """A warning for before training. Later, a larger share would hold out what was trained on."""
    if config.when != "better" or num_held_out >= config.min_samples:
        return None
    return (
        f"With {num_held_out} images held out and promote.min_samples={config.min_samples}, no "
        "version can be compared with a champion. To retrain and promote unattended, raise "
        "data.eval_fraction before the first version is trained."
    )


def failed_gates(metrics: Mapping[str, float], config: PromoteConfig) -> list[str]:
    """A metric that has a standard error must clear its limit by `config.margin` of them."""
    failures = []
    for gate in _GATES:
        if (limit := getattr(config, gate)) is None:
            continue
        bound, _, name = gate.partition("_")
        value, side = metrics[name], "above" if bound == "min" else "below"
        noise = config.margin * metrics.get(f"{name}_error", 0)
        if value - noise > limit if bound == "min" else value + noise < limit:
            continue
        failure = f"Its {name} of {value:.4g} is not {side} promote.{gate}={limit:g}"
        failure += f" by the {noise:.2g} allowed for noise." if noise else "."
        if name == "caption_gain" and value == 0:
            failure += (
                " The held-out images all have the same caption. If that is intended, set "
                "promote.min_caption_gain=null."
            )
        failures.append(failure)
    return failures


def weigh(
    comparisons: Iterator[Mapping[str, float]], margin: float, champion: Version, measure: str
) -> tuple[bool, str]:
    """Decide from a comparison on the present held-out data, and any on the champion's own.

    The challenger must be better in the first and no worse in the second, which is not asked for
    unless it is needed. In neither may it have lost much of the champion's caption gain.
    """
    sentences = []
    for is_champions, metrics in enumerate(comparisons):
        ours, theirs = metrics["challenger_loss"], metrics["champion_loss"]
        noise = margin * metrics["standard_error"]
        is_better, is_level = theirs - ours > noise, abs(theirs - ours) <= noise
        how = "better" if is_better else "no different" if is_level else "worse"
        which = "of the champion's own held-out images" if is_champions else "images"
        sentences.append(
            f"On {metrics['samples']:.0f} {which} that neither trained on, its {measure} is "
            f"{ours:.4f} and that of {champion.uri} is {theirs:.4f}. With {noise:.4f} allowed for "
            f"noise, it is {how}."
        )
        if not (is_better or (is_champions and is_level)):
            return False, " ".join(sentences)
        if _has_lost_captions(metrics, margin):
            sentences.append(
                f"But it follows their captions far less: its caption gain is "
                f"{metrics['caption_gain']:.4f} and the champion's {metrics['champion_gain']:.4f}."
            )
            return False, " ".join(sentences)
    return True, " ".join(sentences)


def _has_lost_captions(metrics: Mapping[str, float], margin: float) -> bool:
    if "champion_gain" not in metrics:  # Gains mean nothing between different VAEs.
        return False
    theirs = metrics["champion_gain"]
    lost = MIN_GAIN_KEPT * theirs - metrics["caption_gain"]
    had_any = theirs > margin * metrics["champion_gain_error"]
    return had_any and lost > margin * metrics["lost_gain_error"]


def _with_errors(challenger: Challenger, context: Context) -> dict[str, float]:
    """Its metrics. The first release's evaluations have no standard errors, so those are added."""
    metrics, tokens = dict(challenger.metrics), challenger.tokens
    if "caption_gain_error" in metrics:
        return metrics
    samples = spread(tokens.details["shard_sizes"]["eval"], challenger.evaluate.max_samples)
    measured = _losses(challenger.dalle, challenger, tokens, samples.tolist(), context)
    return measured.metrics | metrics


def _against(
    champion: Version, challenger: Challenger, context: Context, config: PromoteConfig
) -> tuple[bool, str]:
    dalle, stored = challenger.dalle, find_model(champion.uri)
    if content_digest(select(dalle.files)) == content_digest(select(stored.files)):
        return True, f"It is {champion.uri} with other sampling settings."
    same_vae = content_digest(select(stored.files, "vae")) == vae_digest(dalle)
    same_family = _family(stored.files) == _family(dalle.files)
    same_loss = same_vae and same_family
    try:
        if not same_loss and not challenger.evaluate.features:
            raise _IncomparableError(
                f", whose {'VAE' if same_family else 'kind of generator'} is another, so that "
                "their losses mean different things. With evaluate.features, their images would "
                "be compared."
            )
        if not same_vae and stored.describe("vae")["image"] != _image_policy(dalle):
            raise _IncomparableError(", whose images have another size, fit or background.")
        held_out = _held_out_sets(champion, challenger, context, config)
    except _IncomparableError as why:
        return False, f"It cannot be compared fairly with {champion.uri}{why}"
    compare, measure = (_losses, "image loss") if same_loss else (_distances, "kernel distance")
    copy = stored.copy_to(context.root)
    comparisons = (compare(copy, challenger, *each, context).metrics for each in held_out)
    return weigh(comparisons, config.margin, champion, measure)


class _IncomparableError(Exception):
    """Its message ends the sentence that says that two models cannot be compared."""


def _held_out_sets(
    champion: Version, challenger: Challenger, context: Context, config: PromoteConfig
) -> list[tuple[Manifest, list[list[int]]]]:
    """Tokens with the samples to compare on: the challenger's, then the champion's if need be."""
    theirs, ours = (exposure_of(each.uri, context.root) for each in (champion, challenger.dalle))
    # An untraceable model from which both descend favours neither. What a published model saw is
    # never known, and its images are taken to be other than the user's.
    if lost := sorted(each for each in ours.unknown ^ theirs.unknown if not is_published(each)):
        raise _IncomparableError(f": what {lost[0]} was trained on can no longer be found.")
    present, own = challenger.tokens, next(ancestry(champion.uri, context.root)).tokens
    samples = unseen_samples(present, [ours, theirs], own)
    if len(samples) < config.min_samples:
        raise _IncomparableError(
            f": {len(samples)} held-out images are new to both, and promote.min_samples is "
            f"{config.min_samples}. Add data, or decide yourself with `tessera models promote`."
        )
    if config.accept_data_change or (own and own.inputs["captions"] == present.inputs["captions"]):
        return [(present, samples)]
    is_remote = context.target.compute.target == "tpu" and not storage.is_local(context.root)
    if own is None or (is_remote and storage.is_local(own.uri)):
        raise _IncomparableError(", whose own held-out data are not in the storage.")
    if len(own_samples := unseen_samples(own, [ours, theirs], present)) < _FEWEST_SAMPLES:
        raise _IncomparableError(
            f": only {len(own_samples)} of the champion's own held-out images are new to both."
        )
    return [(present, samples), (own, own_samples)]


def _family(files: Mapping[str, File]) -> str:
    model = json.loads(files["transformer.json"].read())["model"]
    return str(model.get("type", TransformerConfig.type))


def _image_policy(dalle: Manifest) -> dict[str, Any]:
    return json.loads(dalle.files["vae.json"].read())["image"]


def _losses(
    champion: Manifest,
    challenger: Challenger,
    tokens: Manifest,
    samples: list[list[int]],
    context: Context,
) -> Manifest:
    models = {"challenger": challenger.dalle, "champion": champion}
    inputs = {name: content_digest(select(each.files)) for name, each in models.items()}
    job = context.job(
        ComparisonSpec(challenger.settings, samples),
        inputs | {"tokens": tokens.key, "samples": digest(samples)},
        settings={},
        sources={name: each.uri for name, each in models.items()} | {"tokens": tokens.uri},
    )
    return run_job(job, "Comparing", context)[0]


def _distances(
    champion: Manifest,
    challenger: Challenger,
    tokens: Manifest,
    samples: list[list[int]],
    context: Context,
) -> Manifest:
    """Each draws with the settings that it is registered with."""
    samples = samples[:: math.ceil(len(samples) / challenger.evaluate.scored_samples)]
    scoring = Scoring(context, challenger.settings, challenger.evaluate, tokens, samples)
    ours = scoring.drawing(challenger.dalle, challenger.sampling)
    theirs = scoring.drawing(champion, SamplingConfig(**champion.details["sampling"]))
    return scoring.score(ours, theirs)[0]
