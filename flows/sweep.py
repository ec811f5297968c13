"""The flow that trains one config with several values of some settings, and compares them."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from flows.comparison import compare_on
from flows.config.variants import Variant, variants
from flows.execution.runs import flow, name_run
from flows.pipeline import pipeline
from flows.planning.image_settings import with_parents_images
from flows.planning.preflight import check
from flows.reporting.tables import comparison_report
from infra.errors import UserError
from infra.storage import leases
from models.errors import ModelError
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.promotion.gates import failed_gates, for_data
from tasks.reporting import publish_markdown, say


@flow("sweep", activity="sweep")
def sweep(
    config: str,
    vary: Sequence[str],
    data: str = "",
    name: str = "",
    overrides: Sequence[str] = (),
    out: str = "samples",
) -> dict[str, Any]:
    """Train every combination of some settings, and compare the models. None is registered.

    Args:
        config: A recipe, such as small, or the path or URL of a config file.
        vary: Settings with the values to try, each as KEY=A,B, such as dalle.train.lr=1e-3,3e-3.
        data: The captioned images: the URL, or the path on the worker, of a folder, file or glob.
        name: The name of the MLflow experiment. By default, that of the config.
        overrides: Settings to change in every run, each as KEY=VALUE.
        out: A folder or URL for the sheet.
    """
    planned = variants(config, data, name, overrides, vary)
    planned = [dataclasses.replace(each, run=with_parents_images(each.run)) for each in planned]
    first = planned[0].run
    name_run(model=first.name)
    for each in planned:
        if each.run.dalle.every_image and not each.run.data.eval_source:
            raise UserError(
                "A sweep ranks its runs on held-out images. Add --set dalle.every_image=false, or "
                "name further images in data.eval_source."
            )
        check(each.run, "evaluate")
    runs = []
    models = {}
    with leases.running(first.root, first.name, say):  # Until the end, gc leaves every model.
        for number, each in enumerate(planned, 1):
            say(f"Run {number} of {len(planned)}: {each.label}")
            found: dict[str, Any] = {"label": each.label, "overrides": each.changes, "error": None}
            try:
                stages = pipeline(config, data, name, each.overrides, "evaluate")
            except (UserError, ModelError) as error:  # Such as a rate at which training diverges.
                say(f"{each.label} failed, and the sweep goes on. {error}", logging.WARNING)
                runs.append(found | {"error": str(error), "stages": {}})
            else:
                runs.append(found | {"stages": stages["stages"]})
                model = stages["stages"].get("choose") or stages["stages"]["train_dalle"]
                models[each.label] = _model_of(each, model["uri"])
        if not models:
            raise UserError(f"Every run of the sweep failed. The first: {runs[0]['error']}")
        result = compare_on(first, models, None, out) | {"runs": runs}
    _hold_to_gates(result, first.promote)
    publish_markdown("report", comparison_report(result))
    return result


def _hold_to_gates(result: dict[str, Any], config: PromoteConfig) -> None:
    """Withdraw the recommendation if promotion would refuse that model."""
    best = next((each for each in result["runs"] if each["label"] == result["best"]), None)
    if best is None or config.when != "better":
        return
    stages = best["stages"]
    gates = for_data(config, ShardSet.open(stages.get("curate", stages["shard"])["uri"]))
    if failures := failed_gates(stages["evaluate"]["metrics"], gates):
        result["best"] = None
        result["findings"].append(f"But {best['label']} would be held back. {' '.join(failures)}")


def _model_of(variant: Variant, uri: str) -> StoredModel:
    """Give a model its run's sampling settings, since several runs may share its weights."""
    return dataclasses.replace(find_model(uri), sampling=variant.run.sampling.as_json())
