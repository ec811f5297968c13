"""A job as it runs on the accelerator's host, and the steps that all kinds of job share."""

import dataclasses
import importlib
import logging
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from infra import storage
from infra.devices.backends import Backend, create_backend
from infra.devices.backends.base import DTYPES
from infra.runtime.memory import tune_for_compute
from infra.storage.manifest import File, Manifest
from models.interfaces import Trainable, count_parameters
from models.io.quantizing import quantize
from models.io.weights import Weights
from models.layers.quantized import num_quantized
from models.spec import AutoencoderSpec, ModelSpec
from tasks.artifacts.keys import from_json
from tasks.artifacts.kinds import KINDS
from tasks.jobs.job import TRAINED, Job, Spec
from tasks.jobs.status import CURVES
from tasks.training.checkpoints import Checkpoints, snapshot, store_once, store_tensors
from tasks.training.config import TrainConfig
from tasks.training.journal import Journal
from tasks.training.loop import Trainer
from tasks.training.objective import Objective
from tasks.training.sizing import halving, precision
from tasks.training.sizing.cost import Cost, savings_in_words, usable
from tasks.training.sizing.splitting import check_batch

_log = logging.getLogger(__name__)

ASSESSED_SAMPLES = 2048
"""Held-out samples behind the metrics of a training stage."""


def resolve(job: Job) -> tuple[Callable[["Work", Any], Manifest], Spec]:
    """The function that does a job, and the job's settings in the type that it asks for."""
    make = importlib.import_module(f"tasks.{KINDS[job.kind].job}").make
    return make, from_json(typing.get_type_hints(make)["spec"], job.config)


def backend_for(job: Job) -> Backend:
    _, spec = resolve(job)
    return create_backend(job.compute, spec.precision, spec.SPLITS_LAYERS)


@dataclass(frozen=True)
class Work:
    job: Job
    backend: Backend
    journal: Journal
    should_stop: Callable[[], bool]

    def run(self) -> None:
        tune_for_compute()
        self.backend.keep_programs_in(self.job.url("compiled"))
        self.backend.limits_folder = storage.join(self.job.root, halving.FOLDER)
        make, spec = resolve(self.job)
        if self.job.kind == "tokens":  # Training says this later, once it has chosen a precision.
            _log.info("Encoding %s.", self.backend.describe())
        output = make(self, spec)
        self.backend.hosts.first(lambda: output.commit().uri)

    def train(
        self,
        model: Trainable,
        name: str,
        objective: Objective,
        config: TrainConfig,
        output: Manifest,
        parent: Weights | None = None,
        milestones: Sequence[float] = (),
    ) -> Manifest:
        """Train, and return `output` with the weights, stored as `name`, and the curves added.

        It also has the weights as they were at the `milestones`, which are shares of the run.
        """
        job = self.job
        backend = self.backend
        _log.info("Training %s.", backend.describe())
        keep = config.keep_checkpoints
        checkpoints = Checkpoints(job.url("checkpoints"), name, output, keep, backend)
        seed = job.config["seed"]
        trainer = Trainer(objective, config, seed, backend, checkpoints, self.journal, milestones)
        state = trainer.train(model, self.should_stop, parent)
        weights = snapshot(state.weights(), backend)
        files = output.files | store_tensors(job.output, name, weights, backend.hosts)
        files |= self.store(CURVES, storage.to_json(state.record.curves))
        details = dict(output.details)
        last_step = state.record.step
        for step in sorted(set(state.record.kept_steps) - {last_step}):
            if kept := checkpoints.copy_weights(step, job.output):
                files |= kept
                details.setdefault("kept_steps", []).append(step)
        metrics = {
            "steps": last_step,
            "skipped_steps": state.record.num_skipped,
            "outside_steps": 1
            - state.record.step_seconds / max(state.record.seconds, state.record.step_seconds),
            "parameters": count_parameters([model.exported_model()]) + num_quantized(model),
        }
        if model.inherited_tensor_names:
            metrics["trained_parameters"] = Cost(model).num_trained
        if state.best_step is not None:
            metrics["best_step"] = state.best_step
        return dataclasses.replace(output, files=files, metrics=dict(metrics), details=details)

    def fit(self, config: TrainConfig, cost: Cost) -> TrainConfig:
        """Choose a model's precision, mesh and savings. Return a `config` with which it fits."""
        backend = self.backend
        wanted = config.precision
        if self.job.kind in TRAINED and backend.device.type == "cpu" and wanted in ("auto", "fast"):
            best = precision.best_on_this_cpu(cost.model, wanted)
            kept = backend.hosts.first(lambda: precision.keep_choice(self.job.url(), best, wanted))
            backend.dtype = DTYPES[kept]
        if backend.dtype == torch.float16 and not precision.can_use_fp16(cost.model, wanted):
            backend.dtype = torch.float32
        check_batch(backend.mesh, config.batch_size, "vae" if self.job.kind == "vae" else "dalle")
        half = backend.dtype != torch.float32
        rows = config.batch_size // backend.num_replicas
        smallest = min(backend.hosts.gather(backend.accelerator.memory_bytes))
        devices = self.job.compute, backend.mesh, half, smallest
        asked = config
        if cost.model.CAN_BE_QUANTIZED and self.job.kind not in TRAINED:
            # It keeps no activations, so they are no reason to hold weights in fewer bits.
            config = dataclasses.replace(config, activation_checkpointing=True, recomputed_share=1)
        config = cost.least_lossy(config, *devices)
        layout = cost.layout(config, *devices)
        backend.use_mesh(layout.mesh)
        if layout.preview:
            backend.most_drawn = layout.preview.largest_batch(usable(smallest))
        if config.frozen_weights != "full":
            quantize(cost.model, config.frozen_weights)
        has_choice = cost.model.CAN_BE_QUANTIZED or asked.activation_checkpointing == "auto"
        if config.frozen_weights != "full" or (has_choice and self.job.kind in TRAINED):
            _log.info(savings_in_words(config))
        if config.microbatch_size or (size := layout.microbatch_size) == rows:
            return config
        _log.info("Taking %d samples at once on each device, to fit its memory.", size)
        return dataclasses.replace(config, microbatch_size=size)

    def describe(self, spec: AutoencoderSpec | ModelSpec) -> dict[str, File]:
        """Put the files that describe a model in the job's output."""
        files: dict[str, File] = {}
        for name, content in spec.files().items():
            files |= self.store(name, storage.to_json(content))
        return files

    def store(self, name: str, content: bytes) -> dict[str, File]:
        """Put a file in the job's output."""
        return store_once(self.job.output, name, content, self.backend.hosts)
