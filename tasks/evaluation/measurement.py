"""Measuring one model on chosen held-out images, so that it can be paired with another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from infra.storage.manifest import Manifest, digest
from models.config import SamplingConfig
from tasks.artifacts.arrays import load_array
from tasks.artifacts.bundles import content_digest, select
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import root_of
from tasks.artifacts.lineage import training_of
from tasks.artifacts.stored_models import StoredModel
from tasks.data.shards import ShardSet, images_of, read_index
from tasks.evaluation.config import EvaluateConfig, MeasurementSpec
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.scoring import score
from tasks.jobs.launch import Context, run_job
from tasks.training.config import TrainConfig
from tasks.training.data.shuffle import spread

MAX_COMPARED = 4096
"""The most held-out images on which promotion compares two models."""


@dataclass(frozen=True)
class HeldOutImages:
    shards: ShardSet
    samples: list[list[int]]
    """The (shard, row) of each image."""
    captions: list[str]
    digest: str
    """Of the images and the captions, in their order."""

    @classmethod
    def of(
        cls, shards: ShardSet, chosen: Collection[Sequence[int]], among: int = MAX_COMPARED
    ) -> "HeldOutImages":
        """Take the chosen (shard, row) pairs, which are among the first `among` of `spread`.

        They are put in that order, which evaluation uses too. Each image therefore gets the same
        wrong caption in both, and the two report the same caption gain.
        """
        held_out = shards.shards("eval")
        wanted = set(map(tuple, chosen))
        order = spread([shard.num_samples for shard in held_out], among).tolist()
        samples = [each for each in order if tuple(each) in wanted]
        indexes = {shard: read_index(held_out[shard].index) for shard, _ in wanted}
        ids = {shard: images_of(index) for shard, index in indexes.items()}
        images = [ids[shard][row].as_py() for shard, row in samples]
        captions = [indexes[shard]["captions"][row].as_py()[0] for shard, row in samples]
        return cls(shards, samples, captions, digest([shards.pixels_digest, images, captions]))


@dataclass(frozen=True)
class Measurement:
    label: str
    model: StoredModel
    metrics: dict[str, float]
    losses: Scores
    """Its image loss on each image."""
    distances: Scores | None
    """The kernel distances of its samples, if `evaluate.features` names a model to look at them."""
    output: Manifest


def measure(
    label: str,
    model: StoredModel,
    images: HeldOutImages,
    train: TrainConfig,
    config: EvaluateConfig,
    context: Context,
) -> Measurement:
    """The model draws with its own settings. Of `train`, only precision and batch matter."""
    num_scored = min(len(images.samples), config.scored_samples) if config.is_scored else 0
    sampling = SamplingConfig(**model.sampling)
    stored = _in_reach(model, context.root)
    job = context.job(
        MeasurementSpec(train, config, sampling, images.samples, images.captions, num_scored),
        inputs={"model": content_digest(select(model.files)), "images": images.digest},
        settings={"evaluate": keyed(config), "sampling": keyed(sampling), "scored": num_scored},
        sources={"model": stored.uri, "shards": images.shards.manifest.uri},
    )
    output, _ = run_job(job, f"Measuring {label}", context)
    metrics = dict(output.details["metrics"])
    losses = Scores(load_array(output, "losses"), load_array(output, "gains"))
    distances = None
    if num_scored:
        scores, _ = score(job, config, context)
        metrics |= scores.metrics
        if config.features:
            distances = Scores(load_array(scores, "distances"), load_array(scores, "gains"))
    return Measurement(label, model, metrics, losses, distances, output)


def _in_reach(model: StoredModel, root: str) -> Manifest:
    """A job reads only under its storage root. A model that was trained there is not copied."""
    own = training_of(model.uri, root)
    is_here = own and root_of(own.uri) == root
    if own and is_here and content_digest(select(own.files)) == content_digest(select(model.files)):
        return own
    return model.copy_to(root)
