"""What a flow's stages need around them: an MLflow run, and somewhere to run jobs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import yaml

from flows.config import RunConfig
from flows.execution import runs
from infra import storage, tracking
from infra.devices.local_gpus import hiding_gpus
from infra.storage.manifest import digest
from infra.tracking.outbox import Outbox, open_outbox
from infra.tracking.serving_guard import guard_old_versions
from tasks.artifacts.keys import keyed
from tasks.artifacts.lineage import follow_storage
from tasks.artifacts.migrations.commit_keys import keying_for
from tasks.data.shards import ShardSet
from tasks.jobs.launch import Context
from tasks.jobs.targets import Client, create_target
from tasks.reporting import publish_link, say, warn

if TYPE_CHECKING:
    from infra.tracking.weights_and_biases import WandbRun


@contextlib.contextmanager
def open_context(
    run: RunConfig, shards: ShardSet, experiment: str, subject: object = None
) -> Iterator[Context]:
    """Open the trackers' runs and the target for jobs, and yield them as the stages' context.

    There is one MLflow run for one request, however often it is interrupted or repeated. `subject`
    is any JSON that tells requests with the same settings apart.
    """
    settings: list[object] = [
        keyed(each) for each in (run.vae, run.dalle, run.sampling, run.evaluate)
    ]
    if run.vae.source:
        settings.append({"vae": [run.vae.source, run.vae.eval_source]})
    if run.evaluate.guidances:  # They choose the version, so each choice gets its own sheets.
        settings.append([run.evaluate.guidances, run.evaluate.features])
    if how_chosen := keyed(run.choose):
        settings.append(how_chosen)
    if subject:
        settings.append(subject)
    key = digest([shards.pixels_digest, shards.captions_digest, run.seed, settings, run.dalle.init])
    values = run.model_dump(mode="json")

    def introduce(opened: tracking.Run) -> None:
        opened.file("", "config.yaml", yaml.safe_dump(values, sort_keys=False).encode())
        opened.metrics("data", shards.manifest.metrics)
        if run.recipe:
            opened.tag(tracking.RECIPE_TAG, run.recipe, replace=False)

    model_names = (run.name, f"{run.name}-vae")
    open_run = functools.partial(tracking.open_run, experiment, key, values, run.artifacts)
    tensorboard = run.tensorboard and storage.join(storage.absolute(run.tensorboard), run.name)
    with (
        open_outbox(open_run, warn) as outbox,
        _wandb_run(run, digest([experiment, key])) as wandb,
        titled(outbox, wandb),
    ):
        outbox.send("introduction", introduce)
        outbox.send("storage", lambda _: follow_storage(run.root))
        outbox.send("guard", lambda _: guard_old_versions(tracking.client(), warn, model_names))
        target = create_target(run.compute, Client(run.name, run.root, outbox))
        # Encoders and judges take any GPU that they can see.
        gpus = hiding_gpus() if run.compute.device == "cpu" else contextlib.nullcontext()
        with contextlib.closing(target), gpus, keying_for(run.root):
            yield Context(run.name, run.root, run.seed, target, outbox, tensorboard, wandb)


@contextlib.contextmanager
def titled(outbox: Outbox, wandb: "WandbRun | None" = None) -> Iterator[None]:
    """Link the flow's run and MLflow's both ways, and give the trackers' runs the flow's title."""

    def link(opened: tracking.Run) -> None:
        publish_link("mlflow", opened.page(), "Curves and previews in MLflow")
        if page := runs.page():
            opened.link_to_prefect(page)

    def send(title: runs.Title) -> None:
        parts = {"model": title.model, "version": title.version, "outcome": title.outcome}
        outbox.send("title", lambda opened: opened.entitle(str(title), parts, title.is_final))
        if wandb:
            wandb.entitle(str(title), title.tags, title.is_final)

    send(runs.title())
    outbox.send("link", link)
    try:
        yield
    except BaseException as error:
        send(runs.title().ended_by(error))
        raise
    if not runs.title().outcome:
        runs.name_run(outcome="done")
    send(runs.title())


def _wandb_run(run: RunConfig, key: str) -> contextlib.AbstractContextManager["WandbRun | None"]:
    if not run.wandb:
        return contextlib.nullcontext()
    from infra.tracking.weights_and_biases import open_wandb_run

    def announce(place: str) -> None:
        say(f"Weights & Biases: {place}")
        if place.startswith("http"):
            publish_link("wandb", place, "Curves and previews in Weights & Biases")

    return open_wandb_run(run.wandb, key, run.model_dump(mode="json"), announce, warn)
