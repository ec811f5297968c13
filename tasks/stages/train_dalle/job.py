"""Train a transformer. Its output names every file of the bundle."""

from dataclasses import replace

from infra import storage
from infra.runtime import code
from infra.storage.manifest import Manifest
from models.interfaces import Generator
from models.io import lora, pins
from models.io.loading import (
    frozen_weights,
    open_weights,
    read_description,
    trainable_generator,
    unmerged_weights,
)
from tasks.artifacts.bundles import locator, select
from tasks.jobs.host.work import ASSESSED_SAMPLES, Work
from tasks.stages.train_dalle.config import DalleSpec
from tasks.stages.train_dalle.objective import DalleObjective
from tasks.training.data.datasets import TokenDataset
from tasks.training.data.text_states import tokenizer_of
from tasks.training.sizing.cost import Cost
from tasks.training.sizing.splitting import check_transformer


def make(work: Work, spec: DalleSpec) -> Manifest:
    job = work.job
    files = select(Manifest.load(job.sources["vae"]).files)
    files |= Manifest.load(job.sources["tokenizer"]).files
    for file, content in pins.split("transformer", spec.transformer).items():
        files |= work.store(file, storage.to_json(content))
    name, frozen, parent = "transformer", None, None
    if "parent" in job.sources:
        inherited = Manifest.load(job.sources["parent"]).files
        if "lora" in spec.transformer:
            name, frozen = lora.STORED_AS, frozen_weights(locator(inherited))
            parent = unmerged_weights(locator(inherited))
            weights = select(inherited, "transformer").items()
            files = {n: file for n, file in weights if not n.startswith(name)} | files
        else:
            parent = open_weights(name, locator(inherited))
    details = {"sampling": spec.sampling.as_json(), "code": code.fingerprint()}
    output = job.manifest(files=files, details=details)
    model = trainable_generator(spec.transformer, frozen)
    objective = objective_for(work, model, output, spec)
    output = work.train(model, name, objective, objective.config, output, parent)
    output.metrics.update(objective.held_out(model, ASSESSED_SAMPLES))
    return output


def tokens_for(work: Work, split: str) -> TokenDataset:
    tokens = Manifest.load(work.job.sources["tokens"], "tokens")
    # The champion's tokens may lie under another storage root than the job's.
    return TokenDataset(tokens, split, storage.join(tokens.uri, "../.."))


def objective_for(
    work: Work, model: Generator, stored: Manifest, spec: DalleSpec, longest: int = 0
) -> DalleObjective:
    """`model` is on the meta device, and `stored` names the other files of its bundle.

    It may be evaluated on `longest` tokens, which can be more than it was trained on.
    """
    locate = locator(stored.files)
    longest = max(longest, read_description("transformer", locate)["longest_caption"])
    check_transformer(work.backend.mesh, model.config, bool(model.borrowed))
    cost = Cost(model, model.vocabulary.text_slots(longest))
    spec = replace(spec, stage=replace(spec.stage, train=work.fit(spec.stage.train, cost)))
    splits = tokens_for(work, "train"), tokens_for(work, "eval")
    return DalleObjective(*splits, locate, tokenizer_of(stored), spec, work.backend, model, longest)
