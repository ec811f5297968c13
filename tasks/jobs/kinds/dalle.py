"""Train a transformer. Its output names every file of the bundle."""

from infra import storage
from infra.manifest import Manifest
from models.bundle import empty_transformer
from models.config import SamplingConfig
from models.weights import Locate
from tasks.bundles import locator, select
from tasks.config import DalleSettings
from tasks.jobs.work import ASSESSED_SAMPLES, Work
from tasks.keys import from_json
from tasks.training.dalle import DalleObjective
from tasks.training.datasets import Tokens


def make(work: Work) -> Manifest:
    job, settings = work.job, from_json(DalleSettings, work.job.config["stage"])
    files = select(Manifest.load(job.sources["vae"]).files)
    files |= Manifest.load(job.sources["tokenizer"]).files
    files |= work.store("transformer.json", storage.to_json(job.config["transformer"]))
    output = job.manifest(files=files, details={"sampling": job.config["sampling"]})
    locate = locator(files)
    model, objective = empty_transformer(locate), objective_for(work, locate)
    output = work.train(model, "transformer", objective, settings.train, output)
    output.metrics.update(objective.held_out(model, ASSESSED_SAMPLES))
    return output


def tokens_for(work: Work, split: str) -> Tokens:
    return Tokens(Manifest.load(work.job.sources["tokens"], "tokens"), split, work.job.root)


def objective_for(work: Work, locate: Locate) -> DalleObjective:
    config = work.job.config
    return DalleObjective(
        tokens_for(work, "train"),
        tokens_for(work, "eval"),
        locate,
        from_json(DalleSettings, config["stage"]),
        config["evaluate"]["prompts"],
        SamplingConfig(**config["sampling"]),
        config["seed"],
        work.backend,
    )
