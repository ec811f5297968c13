"""Train a generator. Its output names every file of the bundle."""

from dataclasses import replace

from infra.runtime import code
from infra.storage.manifest import Manifest
from models.config import ADAPTERS
from models.interfaces import Generator
from models.io.loading import ModelFiles, trainable_generator
from models.spec import ModelSpec
from tasks.artifacts.bundles import autoencoder_of, locator, select
from tasks.jobs.host.work import ASSESSED_SAMPLES, Work
from tasks.stages.train_dalle.aids import Aids
from tasks.stages.train_dalle.config import DalleSpec
from tasks.stages.train_dalle.objective import DalleObjective
from tasks.training.data.text_states import tokenizer_of
from tasks.training.sizing.cost import Cost
from tasks.training.sizing.splitting import check_generator


def make(work: Work, spec: DalleSpec) -> Manifest:
    job = work.job
    files = select(Manifest.load(job.sources["vae"]).files)
    model_spec = ModelSpec.from_json(spec.transformer, autoencoder_of(files))
    files |= Manifest.load(job.sources["tokenizer"]).files
    files |= work.describe(model_spec)
    name = "transformer"  # What a bundle calls its generator's files, whatever the family.
    frozen = None
    parent = None
    if "parent" in job.sources:
        inherited = Manifest.load(job.sources["parent"]).files
        stored = ModelFiles(locator(inherited))
        if model_spec.lora:
            name = ADAPTERS
            frozen = stored.frozen_weights()
            parent = stored.unmerged_weights()
            # The output names the parent's weights, and stores only adapters of its own.
            weights = select(inherited, "transformer").items()
            files = {n: file for n, file in weights if not n.startswith(name)} | files
        else:
            parent = stored.merged_weights()
    details = {"sampling": spec.sampling.as_json(), "code": code.fingerprint()}
    output = job.manifest(files=files, details=details)
    model = trainable_generator(model_spec, frozen)
    objective = objective_for(work, model, output, spec)
    milestones = spec.stage.lora.milestones
    output = work.train(model, name, objective, objective.config, output, parent, milestones)
    output.metrics.update(objective.held_out(model, ASSESSED_SAMPLES))
    return output


def objective_for(
    work: Work, model: Generator, stored: Manifest, spec: DalleSpec, longest: int = 0
) -> DalleObjective:
    """Fit the training to the devices, and make the objective that supplies its batches.

    `model` is on the meta device, and `stored` names the other files of its bundle. It may be
    evaluated on captions of `longest` tokens, which can be more than it was trained on.
    """
    longest = max(longest, model.spec.longest_caption)
    check_generator(work.backend.mesh, model.spec.config, bool(model.inherited_tensor_names))
    train = work.fit(spec.stage.train, Cost(model, model.spec.text_slots(longest)))
    spec = replace(spec, stage=replace(spec.stage, train=train))
    tokens = Manifest.load(work.job.sources["tokens"], "tokens")
    tokenizer = tokenizer_of(stored, work.job.sources)
    aids = Aids.of(work.job.sources, spec.stage)
    return DalleObjective(tokens, stored, tokenizer, spec, work.backend, model, longest, aids)
