"""A job as it runs on the accelerator's host, and the steps that all kinds of job share."""

import dataclasses
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

from infra import storage
from infra.backends import Backend, create_backend
from infra.manifest import File, Manifest, store
from infra.memory import keep_freed_memory
from models.weights import Locate, StoredTensors
from tasks.bundles import locator
from tasks.jobs.job import Job
from tasks.jobs.journal import CURVES, Journal
from tasks.training.checkpoints import Checkpoints, snapshot, store_tensors
from tasks.training.config import TrainConfig
from tasks.training.loop import Trainer
from tasks.training.objective import Objective
from tasks.training.state import Model, fill_from

ASSESSED_SAMPLES = 2048
"""Held-out samples behind the figures of a training stage."""


def backend_for(job: Job) -> Backend:
    precision = job.config["stage"]["train"]["precision"] if "stage" in job.config else "fp32"
    return create_backend(job.compute, precision)


@dataclass(frozen=True)
class Work:
    job: Job
    backend: Backend
    journal: Journal
    should_stop: Callable[[], bool]

    def run(self) -> Manifest:
        # Denormal numbers turn up in Adam's running squares, and are many times slower.
        torch.set_flush_denormal(True)
        keep_freed_memory()
        return importlib.import_module(f"tasks.jobs.kinds.{self.job.kind}").make(self).commit()

    def train(
        self, model: Model, name: str, objective: Objective, config: TrainConfig, output: Manifest
    ) -> Manifest:
        """Train, and return `output` with the weights and the curves added."""
        job, backend = self.job, self.backend
        keep = config.keep_checkpoints
        checkpoints = Checkpoints(job.url("checkpoints"), name, output, keep, backend)
        trainer = Trainer(objective, config, job.config["seed"], backend, checkpoints, self.journal)
        parent = None
        if "parent" in job.sources:
            parent = StoredTensors(name, locator(Manifest.load(job.sources["parent"]).files))
        state = trainer.train(model, self.should_stop, parent)
        files = output.files | store_tensors(job.output, name, snapshot(state.weights(), backend))
        files |= self.store(CURVES, storage.to_json(state.record.curves))
        metrics = {
            "steps": state.record.step,
            "skipped_steps": state.record.num_skipped,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }
        return dataclasses.replace(output, files=files, metrics=dict(metrics))

    def load(self, model: Model, name: str, locate: Locate) -> None:
        """Give a model on the meta device its stored weights, for inference."""
        self.backend.prepare(model, model.blocks(), recompute=False)
        fill_from(StoredTensors(name, locate), dict(model.named_parameters()), self.backend)
        model.eval()

    def store(self, name: str, content: bytes) -> dict[str, File]:
        """Put a file in the job's output."""
        return {name: store(self.job.output, name, content)}
