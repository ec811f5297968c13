"""Making the VAE and the whole model into versions in the MLflow registry."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from infra import storage, tracking
from infra.storage.manifest import DamagedError, File, Manifest, stage_key, store
from infra.tracking import registry
from infra.tracking.registry import CHAMPION, DECISION_TAG, REASON_TAG, Version
from infra.tracking.standings import HELD_BACK, PROMOTED, follow_alias
from models.config import CAVEATS, SamplingConfig
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import CLAIM
from tasks.artifacts.stored_models import StoredModel
from tasks.evaluation.metrics.junk import weak_tasks
from tasks.evaluation.promotion import decisions
from tasks.evaluation.promotion.rule import Verdict
from tasks.inference.publishing.card import model_card, with_gutters
from tasks.inference.publishing.packaging import save_model
from tasks.inference.publishing.registered import restore_version, share_files
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.reporting import publish_decision, say, warn

_VERSION = 1


@dataclass(frozen=True)
class Registration:
    stage: StageResult
    model: str
    promoted: bool
    reason: str
    champion: str | None
    """The champion now, whichever version that is."""
    outcome: str
    """The decision, or else "unchanged", for the run's name."""


def bundle_for(dalle_uri: str, sampling: SamplingConfig, root: str) -> Manifest:
    """Describe the bundle of a model with these sampling settings, without storing it."""
    dalle = Manifest.load(dalle_uri, "dalle")
    files = select(dalle.files)
    settings = keyed(sampling)
    inputs = {"model": content_digest(files)}
    key = stage_key("bundle", _VERSION, inputs, settings)
    details = {
        "sampling": sampling.as_json(),
        "sources": {"dalle": storage.relative(dalle.uri, root)},
    }
    uri = storage.join(root, "bundles", key)
    return Manifest(uri, "bundle", key, inputs, settings, files, details=details)


def is_decided(name: str, bundle: Manifest, rules: str) -> bool:
    """Say whether the bundle's version has been judged, under these `rules` if it was held back.

    A version is judged only once, so that a rerun cannot undo a person's choice of another.
    """
    version = registry.find(name, bundle.key)
    if version is None:
        return False
    if registry.holder(name, CHAMPION) == version:  # Even if its run was killed before the tags.
        return True
    tags = registry.tags(version)
    if tags.get(DECISION_TAG) == HELD_BACK:
        return tags.get(decisions.RULES_TAG, rules) == rules
    return DECISION_TAG in tags


@stage_task
def register(
    context: Context,
    dalle_uri: str,
    sampling: SamplingConfig,
    verdict: Verdict | None,
    metrics: Mapping[str, float],
) -> Registration | None:
    """Register the model, and act on the `verdict`, which one that was decided before lacks.

    It returns None if the champion is no longer the one that the verdict is about. The version
    must then be judged again.
    """
    stopwatch = Stopwatch("register")
    bundle = _with_caveats(bundle_for(dalle_uri, sampling, context.root), metrics).commit()
    vae = select(bundle.files, "vae")
    run = context.tracking.require()
    promoted = False
    storage.write_bytes(storage.join(bundle.uri, CLAIM + run.id + tracking.registry_mark()), b"")
    with tracking.lock(), tracking.naming_an_outage():
        follow_alias(context.name)
        champion = registry.holder(context.name, CHAMPION)
        if verdict and is_decided(context.name, bundle, verdict.rules):
            verdict = None  # Another run with the same settings came first.
        if verdict and verdict.champion != champion:
            now = champion.uri if champion else "none"
            say(f"The champion has changed meanwhile, and is now {now}. Judging again.")
            return None
        vae_version, is_new = _version(f"{context.name}-vae", content_digest(vae), vae, bundle, run)
        if is_new:
            registry.set_evaluation(vae_version, metrics, run)
        version, is_new = _version(context.name, bundle.key, bundle.files, bundle, run)
        # A rerun without judges leaves the scores that a version has.
        if is_new or "scored_samples" in metrics:
            registry.set_evaluation(version, metrics, run)
        if verdict is None:
            outcome = "unchanged"
            headline = ""
            reason = _unchanged(version, champion)
        else:
            promoted = verdict.promote
            reason = verdict.reason
            outcome = PROMOTED if promoted else HELD_BACK
            card = model_card(StoredModel(version.uri, bundle.files, bundle.details["sampling"]))
            for name, value in verdict.tags.items():
                registry.set_tag(version, name, value)
            decisions.decide(version, promoted, reason, verdict.rules, with_gutters(card))
            publish_decision(version.uri, promoted, reason)
            headline = f"{version.uri} is {'now the champion' if promoted else 'not promoted'}. "
            champion = version if promoted else champion
    output = dataclasses.replace(bundle, metrics={"version": version.number})
    result = stopwatch.result(output, is_new, "version")
    say(headline + reason)
    if champion is None:
        warn(no_champion_yet(version.uri))
    champion_uri = champion.uri if champion else None
    return Registration(result, version.uri, promoted, reason, champion_uri, outcome)


def no_champion_yet(version: str) -> str:
    return (
        "There is no champion yet. Mend what held this version back, which is most often too "
        "little training, and run again. If its samples do look right, run "
        f"`tessera models promote {version}`."
    )


def _with_caveats(bundle: Manifest, metrics: Mapping[str, float]) -> Manifest:
    """Add warnings about weak tasks. A stored bundle keeps its own, as its version has them."""
    with contextlib.suppress(DamagedError):
        if found := Manifest.find(bundle.uri):
            return dataclasses.replace(bundle, files=bundle.files | select(found.files, CAVEATS))
    if not (caveats := weak_tasks(metrics)):
        return bundle
    file = store(bundle.uri, CAVEATS, storage.to_json(caveats))
    return dataclasses.replace(bundle, files=bundle.files | {CAVEATS: file})


def _unchanged(version: Version, champion: Version | None) -> str:
    tags = registry.tags(version)
    start = f"Nothing changed: these data and settings made {version.uri}"
    if champion == version:
        if DECISION_TAG not in tags:  # A run was killed just as it had moved the alias.
            registry.set_tag(version, DECISION_TAG, PROMOTED)
        return f"{start}, which is the champion."
    now = f"The champion is {champion.uri}." if champion else "There is no champion."
    if tags.get(DECISION_TAG) == HELD_BACK:
        now = f"It was held back. {tags.get(REASON_TAG, '')} {now}"
    return f"{start}. {now} To use this one, run `tessera models promote {version.uri}`."


def _version(
    name: str, key: str, files: Mapping[str, File], bundle: Manifest, run: tracking.Run
) -> tuple[Version, bool]:
    if found := registry.find(name, key):
        return found, restore_version(found, files, bundle.details["sampling"])
    with tempfile.TemporaryDirectory() as temporary:
        folder = save_model(files, bundle.details["sampling"], Path(temporary))
        version = registry.add(name, key, folder, run, {registry.BUNDLE_TAG: bundle.uri})
    share_files(version, files)
    return version, True
