"""The main flow: captioned images in, a registered model out."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from flows.config import RunConfig, load_config
from flows.config.pipes import may_run_pipes
from flows.execution.context import open_context
from flows.execution.runs import flow, name_run, name_run_after
from flows.execution.tuning import aids_for, probing_of, rehearsal_for
from flows.planning.epochs import epochs_warnings, num_steps
from flows.planning.image_settings import with_parents_images
from flows.planning.preflight import check
from flows.planning.starting_point import with_right_codes
from flows.reporting.report import run_report
from infra.errors import naming_a_full_disk
from infra.storage import leases
from infra.storage.manifest import Manifest
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import REPORT, ShardSet
from tasks.data.shards.every_image import is_split_by_user, with_every_image
from tasks.evaluation.promotion.caption_fit import check_captions
from tasks.evaluation.promotion.data_change import check_data
from tasks.evaluation.promotion.rule import Challenger, judge, rules_of, too_few_to_compare
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import StageResult, status_in_words
from tasks.maintenance.repair import healing
from tasks.reporting import publish_markdown, say
from tasks.stages import Stage
from tasks.stages.choose import choose
from tasks.stages.curate.task import curate, share_report
from tasks.stages.encode.task import encode
from tasks.stages.evaluate.task import choose_guidance, evaluate
from tasks.stages.register.task import Registration, bundle_for, is_decided, register
from tasks.stages.shard import shard
from tasks.stages.train_dalle.config import PreviewConfig
from tasks.stages.train_dalle.parents import inherit, pin
from tasks.stages.train_dalle.task import train_dalle
from tasks.stages.train_vae.task import train_vae

_UNREGISTERED: dict[str, Any] = {"model": None, "promoted": False, "reason": None, "champion": None}


@flow("pipeline")
@healing
def pipeline(
    config: str = "small",
    # Empty by default, since for None the form hides a field behind a choice of type.
    data: str | None = "",
    name: str | None = "",
    overrides: Sequence[str] | None = (),
    until: Stage = "register",
) -> dict[str, Any]:
    """Train a text-to-image model and register it. Finished stages are not done again.

    Args:
        config: A recipe: smoke (a quick check), demo, lora (on FLUX.2 klein, SDXL, Z-Image or
            Qwen-Image), subject (the same from a few images), finetune (LoRA on Janus), small or
            flow (32 px, on a laptop), photos (64 px), multitask, latent or base (256 px, on a GPU),
            coco or 12b (on TPUs). Or the path or URL of a config file.
        data: The captioned images: the URL, or the path on the worker, of a folder, file or glob.
            smoke and demo draw their own.
        name: The name to register the model under. By default, that of the config.
        overrides: Settings to change, each as KEY=VALUE, such as dalle.train.hours=2.
        until: The last stage to run.
    """
    notes: list[str] = []
    name_run(model=name or PurePath(config).stem)  # In case its settings have a mistake.
    run = load_config(config, data, name, overrides or [], notes)
    name_run(model=run.name)
    run = with_parents_images(run)
    for note in notes:
        say(note, logging.WARNING)
    for warning in check(run, until):
        say(warning, logging.WARNING)
    result = dict(_UNREGISTERED)
    stages: dict[str, StageResult] = {}
    with naming_a_full_disk(), contextlib.ExitStack() as resources:
        for root in dict.fromkeys([run.root, run.vae_root]):
            resources.enter_context(leases.running(root, run.name, say))
        for stage, outcome in _stages(run, until, resources, result):
            stages[stage] = outcome
            if stage == run.stages(until)[-1]:
                break
        if not result["model"]:
            name_run(outcome=f"until {stage}")
    result["stages"] = {stage: dataclasses.asdict(each) for stage, each in stages.items()}
    publish_markdown("report", run_report(run.name, result))
    return result


def _stages(
    run: RunConfig, until: Stage, resources: contextlib.ExitStack, result: dict[str, Any]
) -> Iterator[tuple[Stage, StageResult]]:
    """Run each stage when it is asked for. Registration is noted in `result`."""
    for stage, shards in prepare_data(run, run.root):
        if stage == "curate":
            share_report(Manifest.load(shards.uri), run.name, run.artifacts)
        elif run.dalle.every_image and is_split_by_user(ShardSet.open(shards.uri)):
            run = run.model_copy(
                update={"dalle": dataclasses.replace(run.dalle, every_image=False)}
            )
        yield stage, shards
    is_compared_by_loss = "register" in run.stages() and "choose" not in run.stages()
    num_held_out = 0 if run.dalle.every_image else int(shards.metrics["num_eval"])
    if is_compared_by_loss and (warning := too_few_to_compare(num_held_out, run.promote)):
        say(warning, logging.WARNING)
    split = ShardSet.open(shards.uri)
    data = with_every_image(split) if run.dalle.every_image else split
    earlier = None
    if "train_dalle" in (stages := run.stages(until)):
        earlier = check_data(run.name, data, run.promote, run.root, may_stop="register" in stages)
    run = with_right_codes(_with_parent(run, data), data)
    _warn_of_epochs(run, stages, int(data.manifest.metrics["num_train"]))
    context = resources.enter_context(open_context(run, data, run.name))
    if earlier and "register" in stages and (limit := run.promote.max_misfit) is not None:
        champion, before = earlier
        if before.pixels_digest != data.pixels_digest:
            check_captions(context, champion, (before, data), run.dalle.train, limit)
    vae = _train_vae(run, context, shards.uri)
    _tag_status(context, "train_vae", vae)
    yield "train_vae", vae
    if run.vae_root != run.root:  # An output names only files under its own root.
        vae = train_vae(context, shards.uri, dataclasses.replace(run.vae, reuse=vae.uri))
    tokens = encode(context, data.manifest.uri, vae.uri, run.dalle.mirror)
    yield "encode", tokens
    preview = PreviewConfig.of(run.evaluate)
    aids = aids_for(run, context, data, vae.uri)
    dalle = train_dalle(context, tokens.uri, vae.uri, run.dalle, preview, run.sampling, aids)
    _tag_status(context, "train_dalle", dalle)
    yield "train_dalle", dalle
    probing = None
    measures = {}
    if "choose" in stages:
        probing = probing_of(run, context, dalle.uri)
        rehearse = rehearsal_for(run, context, split, vae.uri, aids)
        dalle, account = choose(probing, run.sampling, rehearse)
        measures = dalle.metrics
        result["choice"] = account.details["choice"] | {"report": account.files[REPORT].url}
        yield "choose", dalle
    sources = {"dalle": dalle.uri, "vae": vae.uri, "tokens": tokens.uri}
    if run.evaluate.guidances:
        chosen = choose_guidance(context, sources, run.dalle, run.evaluate, run.sampling)
        run = run.model_copy(update={"sampling": chosen})
    evaluation = evaluate(context, sources, run.dalle, run.evaluate, run.sampling)
    yield "evaluate", evaluation
    model = dataclasses.replace(find_model(dalle.uri), sampling=run.sampling.as_json())
    metrics = evaluation.metrics | measures
    challenger = Challenger(model, data, metrics, run.dalle.train, run.evaluate, probing)
    registration = _register(run, context, challenger, result.get("choice", {}).get("reason", ""))
    result |= {name: getattr(registration, name) for name in _UNREGISTERED}
    name_run_after(registration.model, outcome=registration.outcome)
    yield "register", registration.stage


def _register(
    run: RunConfig, context: Context, challenger: Challenger, why_chosen: str
) -> Registration:
    """Judge the model and register it, and do so again if the champion changes in between."""
    context.tracking.require()
    uri = challenger.model.uri
    bundle = bundle_for(uri, run.sampling, run.root)
    rules = rules_of(run.promote, challenger)
    while True:
        verdict = None
        if not is_decided(run.name, bundle, rules):
            verdict = judge(context, challenger, run.promote)
            verdict = dataclasses.replace(verdict, reason=f"{why_chosen} {verdict.reason}".strip())
        context.target.close()  # A rented machine is not kept for registering.
        if registration := register(context, uri, run.sampling, verdict, challenger.metrics):
            return registration


def prepare_data(run: RunConfig, root: str) -> Iterator[tuple[Stage, StageResult]]:
    """Run the stages that come before any training. The last one's output is the dataset."""
    allow_pipe = may_run_pipes(run.data, run.typed_sources)
    shards = shard(run.curate.reading(run.data), root, allow_pipe)
    yield "shard", shards
    if run.curate.is_asked_for(run.data):
        yield "curate", curate(shards.uri, run.data, run.curate, root, allow_pipe)


def _warn_of_epochs(run: RunConfig, stages: Sequence[Stage], num_images: int) -> None:
    trained = {"vae": run.vae.train} if run.vae.is_trained and not run.vae.source else {}
    trained |= {"dalle": run.dalle.train} if "train_dalle" in stages else {}
    epochs = {
        name: (num_steps(train, num_images) or 0) * train.batch_size / num_images
        for name, train in trained.items()
        if not train.hours  # Which may well end it sooner.
    }
    for warning in epochs_warnings(epochs, num_images):
        say(warning, logging.WARNING)


def _tag_status(context: Context, stage: Stage, result: StageResult) -> None:
    """Say in MLflow whether a stage trained, since a cached one's curves are logged too."""
    status = status_in_words(stage, result.status, result.metrics)
    tag = f"tessera.{stage}"
    value = "trained" if status == "ran" else status
    context.tracking.send(tag, lambda run: run.tag(tag, value, replace=status == "ran"))


def _with_parent(run: RunConfig, data: ShardSet) -> RunConfig:
    """Resolve `dalle.init` to one stored model, and take over what comes with that."""
    request = {
        "pixels": data.pixels_digest,
        "captions": data.captions_digest,
        "seed": str(run.seed),
    }
    pinned = pin(run.vae, run.dalle, run.name, request, run.root)
    vae, dalle = inherit(run.vae, pinned, run.root, run.given, run.from_recipe)
    sampling = run.sampling
    if dalle.init:
        parent = find_model(dalle.init).spec
        suggested = parent.family.sampling_for(parent).items()
        unset = {name: value for name, value in suggested if f"sampling.{name}" not in run.given}
        sampling = dataclasses.replace(sampling, **unset)
    return run.model_copy(update={"vae": vae, "dalle": dalle, "sampling": sampling})


def _train_vae(run: RunConfig, context: Context, shards_uri: str) -> StageResult:
    """Train or reuse the VAE, which may have data and storage of its own."""
    data = run.data
    own = run.vae
    if own.source and not own.reuse:
        data = dataclasses.replace(data, source=own.source, eval_source=own.eval_source)
    if data != run.data:
        shards_uri = shard(data, run.vae_root, may_run_pipes(data, run.typed_sources)).uri
    elif run.vae_root != run.root:
        shards_uri = [*prepare_data(run, run.vae_root)][-1][1].uri
    return train_vae(dataclasses.replace(context, root=run.vae_root), shards_uri, own)
