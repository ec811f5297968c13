"""Stopping a run that would fall back to the CPU against its user's intention."""

import math
import os
import time
from dataclasses import replace

from flows.config import RunConfig
from flows.planning.epochs import num_steps
from infra.devices.compute import ComputeConfig, num_local_gpus
from infra.devices.local_gpus import gpu_names, has_apple_gpu, why_torch_cannot_use_gpus
from infra.errors import UserError
from infra.storage.manifest import DamagedError
from infra.tracking.registry import CHAMPION
from models.spec import ModelSpec
from tasks.artifacts.lineage import training_of
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.stages.train_dalle.parents import likely_parent, shortened
from tasks.training.config import TrainConfig

MOST_CPU_HOURS = 48
_CPU_MFU = 0.5
"""The share of the speed of one large matrix product that training is taken to reach."""
_SURELY_SHORT = 1e15
"""Operations. One slow core does these in half of `MOST_CPU_HOURS`."""
_PROBE_SIDE = 1024
_PROBE_REPEATS = 5
_TO_INSIST = "add --set compute.device=cpu"


def check_gpus(compute: ComputeConfig) -> None:
    """Raise if this machine has a GPU that the run would want, and torch cannot use it."""
    if compute.device == "mps" and not has_apple_gpu():
        raise UserError(
            "compute.device is mps, which needs a Mac with Apple silicon and a Python for arm64. "
            "Set it to auto."
        )
    if not _runs_here(compute) or compute.device == "cpu" or not (names := gpu_names()):
        return
    if problem := why_torch_cannot_use_gpus():
        raise UserError(
            f"This machine has a GPU ({names[0]}), but torch cannot use it: {problem}. Install a "
            "torch that is built for this GPU and its driver (see docs/guides/installing.md), or "
            f"update the driver. To train on the CPU instead, {_TO_INSIST}"
        )


def check_time_on_cpu(run: RunConfig, with_dalle: bool) -> None:
    """Raise if the run was left to choose its device, finds only a CPU, and would take days."""
    if run.compute.device != "auto" or not _runs_here(run.compute) or num_local_gpus():
        return
    if run.compute.uses_apple_gpu:
        return
    try:
        run, parent = _as_it_would_train(run, with_dalle)
    except DamagedError:  # The run mends its parent, if it turns out to need it.
        return
    if _is_surely_short(run, with_dalle):  # Which spares most runs the import of torch.
        return
    hours = _hours_on_this_cpu(run, parent)
    if hours >= MOST_CPU_HOURS:
        raise UserError(
            f"This machine has no GPU, and training would take about {hours / 24:,.0f} days on its "
            "CPU. Run it on a GPU, choose a smaller recipe such as photos or small, or limit it "
            f"with dalle.train.hours and vae.train.hours. To train here all the same, {_TO_INSIST}"
        )


def cpu_flops(bfloat16: bool) -> float:
    """Time a large matrix product, and return this CPU's operations in a second."""
    import torch

    from infra.devices.backends.base import cpu_has_bfloat16

    dtype = torch.bfloat16 if bfloat16 and cpu_has_bfloat16() else torch.float32
    matrix = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=dtype)
    fastest = math.inf
    for _ in range(_PROBE_REPEATS):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * _PROBE_SIDE**3 / fastest


def _runs_here(compute: ComputeConfig) -> bool:
    on_cluster = compute.target == "ray" and os.getenv("RAY_ADDRESS")
    return not (compute.uses_xla or compute.target == "tpu" or on_cluster)


def _as_it_would_train(run: RunConfig, with_dalle: bool) -> tuple[RunConfig, ModelSpec | None]:
    """Return the run with the architectures that it takes over, and its parent's description."""
    vae = run.vae
    dalle = run.dalle
    parent = None
    if name := likely_parent(dalle, run.name):
        parent = _stored(name).spec
        if dalle.init == CHAMPION and name != dalle.retrain.start:
            dalle = replace(dalle, train=shortened(dalle))
        dalle = replace(dalle, model=parent.config)
    if reused := name or vae.reuse:
        model = _stored(reused).autoencoder.config
        vae = replace(vae, reuse=reused, model=model)
    changes = {
        "vae": vae,
        "dalle": dalle,
        "compute": replace(run.compute, accelerator=None),
        "until": "train_dalle" if with_dalle else "train_vae",
    }
    return run.model_copy(update=changes), parent


def _stored(name: str) -> StoredModel:
    """A version that was trained here need not be downloaded from the registry."""
    trained = training_of(name)
    if trained and "transformer.json" in trained.files:
        return StoredModel(name, trained.files, {})
    return find_model(name)


def _is_surely_short(run: RunConfig, with_dalle: bool) -> bool:
    """Count as if every weight were used at every pixel or token, which is too many."""
    spec = run.model_spec
    if with_dalle and not spec.family.min_parameters(spec):  # Only its published files can say.
        return False
    models = []
    if run.vae.is_trained:
        num_pixels = math.prod(spec.autoencoder.image_shape[:2])
        num_weights = spec.autoencoder.kind.min_parameters(run.vae.model)
        models.append((run.vae.train, num_weights * num_pixels))
    if with_dalle:
        num_tokens = spec.num_cells + spec.max_text_tokens
        models.append((run.dalle.train, spec.family.min_parameters(spec) * num_tokens))
    return sum(_share_of_limit(train, 6 * uses) for train, uses in models) < 1


def _share_of_limit(train: TrainConfig, flops_per_sample: int) -> float:
    steps = num_steps(train, None) or math.inf
    by_arithmetic = steps * train.batch_size * flops_per_sample / _SURELY_SHORT
    return min(by_arithmetic, (train.hours or math.inf) / MOST_CPU_HOURS)


def _hours_on_this_cpu(run: RunConfig, parent: ModelSpec | None) -> float:
    """A length in epochs of data that cannot be counted yet adds nothing."""
    from flows.planning.estimate import Estimate  # They import torch.
    from flows.planning.plan import Plan

    if run.vae.reuse and "train_dalle" not in run.stages():
        return 0
    plan = replace(Plan.of(run), stored_parent=parent)
    trains = [getattr(run, name).train for name in plan.models]
    peak = cpu_flops(bfloat16=all(each.precision != "fp32" for each in trains))
    estimate = Estimate.of(plan, speed=_CPU_MFU * peak)
    return sum(each.hours or 0 for each in estimate.models.values())
