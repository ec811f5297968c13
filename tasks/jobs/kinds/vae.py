"""Train a VAE, or take one that is reused, and assess it on held-out pictures."""

from dataclasses import asdict

from infra import storage
from infra.images import encode_png
from infra.manifest import Manifest
from models.bundle import empty_vae
from tasks.bundles import locator
from tasks.config import VaeSettings
from tasks.data.shards import ShardSet
from tasks.jobs.work import ASSESSED_SAMPLES, Work
from tasks.keys import from_json
from tasks.training.cost import Cost
from tasks.training.state import load
from tasks.training.vae import VaeObjective


def make(work: Work) -> Manifest:
    job, settings = work.job, from_json(VaeSettings, work.job.config["stage"])
    shards = ShardSet.open(job.sources["shards"])
    if settings.reuse:
        files = Manifest.load(job.sources["reuse"]).files
    else:
        description = {"model": asdict(settings.model), "image": asdict(shards.policy)}
        files = work.store("vae.json", storage.to_json(description))
    output, model = job.manifest(files=files), empty_vae(locator(files))
    config = work.fit(settings.train, Cost(model, shards.policy.size))
    objective = VaeObjective(shards, model, config, job.config["seed"], work.backend)
    if settings.reuse:
        load(model, "vae", locator(files), work.backend)
    else:
        output = work.train(model, "vae", objective, config, output)
    output.metrics.update(objective.assess(model, ASSESSED_SAMPLES))
    output.files.update(work.store("reconstructions.png", encode_png(objective.preview(model))))
    return output
