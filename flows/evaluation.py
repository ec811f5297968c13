"""The flow that measures a model which exists, on its own held-out data or on other data."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from flows.config import RunConfig
from flows.execution.context import open_context
from flows.execution.runs import flow, name_run_after
from flows.pipeline import prepare_data
from flows.planning.preflight import check
from flows.reporting.report import run_report
from infra import storage
from infra.errors import UserError
from infra.storage import leases
from infra.tracking import registry
from tasks.artifacts.lineage import shards_of
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.reporting import publish_markdown, say
from tasks.stages.encode.task import encode
from tasks.stages.evaluate.task import evaluate
from tasks.stages.train_dalle.parents import inherit
from tasks.stages.train_vae.task import train_vae


@flow("evaluation", activity="evaluation")
def evaluation(model: str, data: str = "", overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Measure a model and draw its sheets. Nothing is trained, registered or promoted.

    Args:
        model: models:/NAME@champion, models:/NAME/3, or the URL of a bundle.
        data: Captioned images, all of which count as held out. By default, the held-out part of
            the model's own source as that is now.
        overrides: Settings to change, each as KEY=VALUE, such as sampling.guidance=2.
    """
    name_run_after(model)
    stored = find_model(model)
    name_run_after(stored.uri)
    run = RunConfig.of(_settings_of(stored, data), data, overrides)
    for warning in check(run, "evaluate", trains=False):
        say(warning, logging.WARNING)
    with leases.running(run.root, run.name, say):
        stages = dict(prepare_data(run, run.root))
        shards = [*stages.values()][-1].uri
        vae, dalle = inherit(run.vae, run.dalle, run.root)
        with open_context(run, ShardSet.open(shards), f"{run.name}-evaluation") as context:
            stages["train_vae"] = train_vae(context, shards, vae)
            stages["encode"] = encode(context, shards, stages["train_vae"].uri)
            sources = {"dalle": str(dalle.init), "vae": stages["train_vae"].uri}
            sources["tokens"] = stages["encode"].uri
            stages["evaluate"] = evaluate(context, sources, dalle, run.evaluate, run.sampling)
    outcomes = {name: dataclasses.asdict(each) for name, each in stages.items()}
    publish_markdown("report", run_report(stored.uri, {"model": None, "stages": outcomes}))
    return {"model": stored.uri, "metrics": stages["evaluate"].metrics, "stages": outcomes}


def _settings_of(stored: StoredModel, data: str) -> dict[str, Any]:
    values: dict[str, Any] = {"sampling": stored.sampling, "dalle": {"init": stored.uri}}
    values["vae"] = {"reuse": stored.uri, "min_code_usage": 0}
    if registry.is_registry_uri(stored.uri):
        values["name"] = registry.resolve(stored.uri).name
    if shards := shards_of(stored.uri):
        values |= {"storage": storage.join(shards.uri, "../.."), "data": shards.details["config"]}
        values["curate"] = {} if data else shards.details.get("curate", {})
    if data:
        values["data"] = stored.policy.as_settings() | {"source": data, "eval_source": data}
        values["data"]["trigger"] = stored.spec.trigger
    elif not shards:
        raise UserError(f"What {stored.uri} was trained on cannot be found. Give it data.")
    elif not shards.metrics["num_eval"]:
        raise UserError(f"{stored.uri} learned from every image that it had. Give it other data.")
    return values
