"""What a run adds to its training when it tunes a base on a subject."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from flows.config import RunConfig
from infra.storage.manifest import Manifest
from infra.tracking.outbox import Discarding
from tasks.artifacts.published import is_published
from tasks.data.shards import ShardSet
from tasks.evaluation.subject.config import FEWEST_HELD_OUT
from tasks.evaluation.subject.probing import Probing
from tasks.jobs.launch import Context
from tasks.reporting import say
from tasks.stages.encode.task import encode
from tasks.stages.train_dalle.aids.class_images import draw_class_images
from tasks.stages.train_dalle.aids.masks import store_masks
from tasks.stages.train_dalle.config import PreviewConfig
from tasks.stages.train_dalle.task import train_dalle


def aids_for(run: RunConfig, context: Context, data: ShardSet, vae_uri: str) -> dict[str, Manifest]:
    """Make the masks and the class images, if the settings ask for them."""
    aids = {}
    if run.dalle.masked_loss:
        aids["masks"] = store_masks(run.curate.reading(run.data), data, vae_uri, context.root)
    if run.dalle.prior.images and run.class_prompt:
        aids["class_images"] = draw_class_images(
            context, run.dalle, vae_uri, run.class_prompt, run.sampling, run.evaluate.batch_size
        )
    return aids


def probing_of(run: RunConfig, context: Context, dalle_uri: str) -> Probing:
    trained = Manifest.load(dalle_uri, "dalle")
    return Probing(context, trained, run.dalle.train, run.choose, run.evaluate.batch_size)


def rehearsal_for(
    run: RunConfig, context: Context, split: ShardSet, vae_uri: str, aids: Mapping[str, Manifest]
) -> Callable[[], Probing] | None:
    """Return what trains once more without the held-out images, if that would give a fair loss.

    A parent that was tuned here may have learned from those images.
    """
    num_spared = min(int(split.manifest.metrics["num_eval"]), run.choose.held_out_images)
    if not run.dalle.every_image or num_spared < FEWEST_HELD_OUT:
        return None
    if not is_published(Manifest.load(str(run.dalle.init)).details["origin"]):
        return None

    def rehearse() -> Probing:
        say(f"Rehearsing the run without {num_spared} of its images, for a held-out loss.")
        aside = replace(context, tracking=Discarding(), tensorboard=None, wandb=None)
        tokens = encode(aside, split.manifest.uri, vae_uri, run.dalle.mirror)
        preview = PreviewConfig.of(run.evaluate)
        trained = train_dalle(aside, tokens.uri, vae_uri, run.dalle, preview, run.sampling, aids)
        return probing_of(run, aside, trained.uri)

    return rehearse
