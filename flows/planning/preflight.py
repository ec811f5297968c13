"""Checks that cost nothing, made before any work is paid for."""

from dataclasses import replace
from importlib.util import find_spec

from flows.config import RunConfig
from flows.planning.capacity import check_capacity, check_meshes, expected_mesh
from flows.planning.device_check import check_gpus, check_time_on_cpu
from flows.planning.starting_point import check_starting_point
from infra import storage, tracking
from infra.errors import UserError, missing_extra
from infra.storage.destinations import check_destination
from infra.tpu import access
from tasks.evaluation.metrics.feature_extractors import InceptionFeatures, pin_extractors
from tasks.stages.curate.curation import Curation
from tasks.stages.train_dalle.tokenizer import fetch_tokenizer


def check(run: RunConfig, until: str, trains: bool = True) -> list[str]:
    """Raise for what is wrong, and return warnings of what could not be checked."""
    stages = run.stages(until)
    if not run.data.source:
        raise UserError("No data were given. Add --data SOURCE, or set data.source.")
    if "dalle.every_image" in run.from_recipe and not run.data.trigger:
        raise UserError(
            "A subject needs words that will call it up. Add --set data.trigger='sks dog': a rare "
            "word, and then what the subject is."
        )
    if run.wandb and not find_spec("wandb"):
        raise missing_extra("wandb", "wandb")
    if "train_vae" in stages:
        tracking.check_registry()
        check_gpus(run.compute)
        _check_compute(run, "train_dalle" in stages)
    rents = "train_vae" in stages and run.compute.target == "tpu" and run.compute.tpu.rent
    if rents:
        _check_rental(run)
    for root in dict.fromkeys([run.root, run.vae_root]):
        check_destination(root, advice="Set another `storage`.")
    for setting, place in {"artifacts": run.artifacts, "tensorboard": run.tensorboard}.items():
        if place:
            check_destination(place, advice=f"Set another `{setting}`.")
    check_destination(storage.home(), advice="Set TESSERA_HOME to a folder of your own.")
    if "curate" in stages:
        Curation.of(run.data, run.curate)
    if "train_vae" in stages:
        check_starting_point(run, "train_dalle" in stages and trains)
        if trains:
            check_time_on_cpu(run, "train_dalle" in stages)
    if run.dalle.text.tokenizer and "train_dalle" in stages:
        fetch_tokenizer(run.dalle.text.tokenizer, run.root)
    if "choose" in stages:
        pin_extractors(run.choose.features, run.choose.clip)
    if "evaluate" in stages:
        pin_extractors(run.evaluate.features, run.evaluate.clip)
        if run.evaluate.inception:
            InceptionFeatures()
    return access.check_project(run.compute.tpu, run.root, run.vae_root) if rents else []


def _check_rental(run: RunConfig) -> None:
    from flows.planning.plan import Plan  # It imports torch.

    for root in dict.fromkeys([run.root, run.vae_root]):
        access.check_settings(run.compute.tpu, root)
    if not (plan := Plan.of(run)).fits:
        raise UserError(plan.shortfall())


def _check_compute(run: RunConfig, with_dalle: bool) -> None:
    compute = run.compute
    if compute.target == "local" and compute.uses_xla and not find_spec("torch_xla"):
        raise missing_extra("torch-xla", "tpu")
    if compute.target == "local":  # What is only planned for must not stand in for what is here.
        compute = replace(compute, accelerator=None)
    check_capacity(compute, run, with_dalle)
    check_meshes(expected_mesh(compute), run.vae, run.dalle, with_dalle)
