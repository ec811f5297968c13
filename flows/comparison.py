"""The flow that compares models which exist."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flows.config import RunConfig
from flows.config.pipes import may_run_pipes
from flows.execution.context import open_context
from flows.execution.runs import flow, name_run_after
from flows.reporting.differences import differences
from flows.reporting.tables import comparison_report
from infra.errors import UserError
from infra.storage import leases
from infra.storage.destinations import check_destination
from infra.storage.manifest import Manifest
from infra.tracking import registry
from tasks.artifacts.kinds import root_of
from tasks.artifacts.lineage import shards_of
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.comparison import compare
from tasks.evaluation.metrics.feature_extractors import pin_extractors
from tasks.reporting import publish_markdown, say
from tasks.stages.shard import shard

_SAMPLES_PER_PROMPT = 4


@flow("comparison", activity="comparison")
def comparison(
    models: Sequence[str], data: str = "", overrides: Sequence[str] = (), out: str = "samples"
) -> dict[str, Any]:
    """Measure models on the same images, and draw them side by side. Nothing is promoted.

    Args:
        models: Two or more of models:/NAME@champion, models:/NAME/3, or the URL of a bundle.
        data: Captioned images to measure on. By default, the first model's held-out images.
        overrides: Settings to change, each as KEY=VALUE, such as evaluate.prompts=[a robin].
        out: A folder or URL for the sheet.
    """
    _name_run_after(models)  # As they were given, in case one of them cannot be found.
    found, run = prepare(models, data, overrides)
    _name_run_after(list(found))
    check_destination(out)
    with leases.running(run.root, run.name, say):
        allow_pipe = may_run_pipes(run.data, run.typed_sources)
        shards = shard(run.data, run.root, allow_pipe).uri if data else None
        result = compare_on(run, found, shards, out)
    publish_markdown("report", comparison_report(result))
    return result


def prepare(
    models: Sequence[str], data: str, overrides: Sequence[str]
) -> tuple[dict[str, StoredModel], RunConfig]:
    """Return the models by their URIs, and the settings. This finds most mistakes at no cost."""
    found = {each.uri: each for each in map(find_model, models)}
    if len(found) < 2:
        same = f", and these are all {next(iter(found))}" if len(models) > 1 else ""
        raise UserError(f"A comparison needs two different models{same}.")
    names = [registry.resolve(uri).name for uri in found if registry.is_registry_uri(uri)]
    values: dict[str, Any] = {"evaluate": {"samples_per_prompt": _SAMPLES_PER_PROMPT}}
    values |= {"name": names[0]} if names else {}
    if own := _own_shards(found):
        values["storage"] = root_of(own.uri)
    elif not data:
        raise UserError("What these models were trained on cannot be found. Add --data SOURCE.")
    # A published pipeline takes any size, so it is measured at that of the others.
    flexible = {uri for uri, each in found.items() if is_published(uri) and each.takes_any_size}
    fixed = [each for uri, each in found.items() if uri not in flexible]
    largest = max(fixed or found.values(), key=_size)
    values["vae"] = {"reuse": largest.uri}  # Or the size must suit the default VAE.
    values["data"] = largest.policy.as_settings()
    if data:
        triggers = {each.spec.trigger for each in found.values()} - {None}
        shared = triggers.pop() if len(triggers) == 1 else None
        values["data"] |= {"source": data, "eval_source": data, "trigger": shared}
    run = RunConfig.of(values, data, overrides)
    pin_extractors(run.evaluate.features, run.evaluate.clip)
    asked = dataclasses.asdict(run.sampling)
    asked = {name: value for name, value in asked.items() if f"sampling.{name}" in run.given}
    for uri, model in found.items():
        model = model.for_images(run.data.policy) if uri in flexible else model
        found[uri] = dataclasses.replace(model, sampling=model.sampling | asked)
    return found, run


def compare_on(
    run: RunConfig, models: Mapping[str, StoredModel], shards_uri: str | None, out: str
) -> dict[str, Any]:
    """Compare models, which are given by label, on these shards or else on one model's own."""
    shards = Manifest.load(shards_uri) if shards_uri else _own_shards(models)
    assert shards is not None
    subject = [[each.uri, each.sampling] for each in models.values()]
    with open_context(run, ShardSet(shards), f"{run.name}-comparison", subject) as context:
        margin = run.promote.margin
        result = compare(context, models, shards.uri, run.dalle.train, run.evaluate, margin, out)
    return result | {"settings": differences(list(models.values()))}


def _name_run_after(models: Sequence[str]) -> None:
    """Give the run a name such as "birds v2 compared with v5, fish v1"."""
    if len(models) < 2:
        return
    first, *others = models
    own_name, _ = registry.name_and_number(first) or (None, None)
    labels = []
    for uri in others:
        name, number = registry.name_and_number(uri) or (uri.rstrip("/").rpartition("/")[2], None)
        if number is None:
            labels.append(name)
        else:
            labels.append(f"v{number}" if name == own_name else f"{name} v{number}")
    name_run_after(first, activity=f"compared with {', '.join(labels)}")


def _own_shards(models: Mapping[str, StoredModel]) -> Manifest | None:
    """Find the shards of the model with the largest images, which can be shrunk for the others."""
    ordered = sorted(models.values(), key=lambda each: -_size(each))
    return next(filter(None, (shards_of(each.uri) for each in ordered)), None)


def _size(model: StoredModel) -> int:
    return model.policy.size
