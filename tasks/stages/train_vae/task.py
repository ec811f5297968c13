"""The flow's side of the stage: its key, and the check of the codebook."""

import contextlib
from dataclasses import replace

from infra.errors import UserError
from infra.images import ImagePolicy
from infra.storage.manifest import DamagedError, Manifest
from models.spec import AutoencoderSpec
from tasks.artifacts.bundles import autoencoder_of, keep_description, select
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import source
from tasks.artifacts.published import is_published
from tasks.artifacts.stored_models import StoredModel, find_model
from tasks.data.shards import ShardSet, images_of, read_index
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.jobs.stage_tasks import StageResult, Stopwatch, stage_task
from tasks.stages.train_vae.config import VaeSettings, VaeSpec
from tasks.stages.train_vae.network import WEIGHTS, fetch_network

_MOST_LISTED = 20_000


@stage_task
def train_vae(context: Context, shards_uri: str, settings: VaeSettings) -> StageResult:
    stopwatch = Stopwatch("train_vae")
    job = vae_job(context, ShardSet.open(shards_uri), settings)
    label = "Training the VAE" if settings.is_trained else "Assessing the VAE"
    output, ran = run_job(job, label, context)
    result = stopwatch.result(output, ran, "steps", "psnr", "ssim", "codes_used")
    # Only a codebook that was trained here can have collapsed.
    spec = autoencoder_of(output.files)
    if spec.kind.is_trained and spec.latents.num_codes:
        check_codebook(output, settings.min_code_usage)
    return result


def vae_job(context: Context, shards: ShardSet, settings: VaeSettings) -> Job:
    inputs = {"pixels": shards.pixels_digest}
    sources = {"shards": shards.manifest.uri}
    key_settings = {"model": keyed(settings.model), "train": keyed(settings.train)}
    is_costly = False
    if settings.reuse:
        stored = reused_vae(settings, shards.policy)
        is_costly = bool(stored.autoencoder.base) and stored.autoencoder.latents.is_continuous
        reused = stored.copy_to(context.root)
        inputs["vae"] = reused.key
        sources["reuse"] = reused.uri
        key_settings = {}
    elif settings.is_trained and settings.loss.perceptual_weight:
        name = settings.loss.network
        network = StoredModel(name, {WEIGHTS: fetch_network(name)}, {}).copy_to(context.root)
        inputs["network"] = network.key
        sources["network"] = network.uri
        key_settings["loss"] = keyed(settings.loss)
    key_settings["image"] = keyed(shards.policy)
    if is_costly and shards.manifest.metrics["num_eval"] <= _MOST_LISTED:
        # A published one is large, so its assessment stands while the data only grow a little. The
        # lowest id is likely to change by the time that they have doubled.
        held_out = _held_out_images(shards)
        lasting = inputs | {"pixels": min(held_out)}
        job = context.job(VaeSpec(settings), lasting, key_settings, sources)
        with contextlib.suppress(DamagedError):
            found = Manifest.find(job.output)
            earlier = found and source(found, "shards")
            if not found or (earlier and _held_out_images(ShardSet(earlier)) <= held_out):
                return job
    return context.job(VaeSpec(settings), inputs, key_settings, sources)


def _held_out_images(shards: ShardSet) -> set[str]:
    indexes = (read_index(shard.index) for shard in shards.shards("eval"))
    return {image for index in indexes for image in images_of(index).to_pylist()}


def reused_vae(settings: VaeSettings, policy: ImagePolicy, any_size: bool = True) -> StoredModel:
    """Find the VAE that `settings.reuse` names, and describe it as taking these images.

    A published one may be used at `any_size`, unless its generator is too.
    """
    stored = find_model(str(settings.reuse))
    spec = stored.autoencoder
    from_hub = is_published(settings.reuse)
    if (from_hub and any_size) or stored.takes_any_size:
        spec = _published_for(spec, settings, policy)
    elif stored.policy.shape != policy.shape:
        height, width, channels = stored.policy.shape
        oblong = f", data.image_width={width}" if stored.policy.width or policy.width else ""
        raise UserError(
            f"The VAE of {stored.uri} is for other images. To use it, set "
            f"data.image_size={height}{oblong} and data.channels={channels}."
        )
    spec = replace(spec, image=policy.as_json())
    spec.check(policy.buckets)
    files = select(stored.files, "vae")
    # A model prepares its inputs as its description says, so that must be how these data were.
    if from_hub or stored.policy != policy:
        files |= keep_description(spec)
    return StoredModel(stored.uri, files, {})


def _published_for(
    spec: AutoencoderSpec, settings: VaeSettings, policy: ImagePolicy
) -> AutoencoderSpec:
    """A published autoencoder is convolutional, and takes any size that its reduction divides."""
    step = spec.latents.reduction
    channels = spec.image["channels"]
    if policy.size % step or policy.channels != channels:
        raise UserError(
            f"{settings.reuse} reduces images {step} times each way, and takes {channels} "
            f"channels. Set data.image_size={policy.size + -policy.size % step} and "
            f"data.channels={channels}."
        )
    if spec.base and settings.pixel_range:
        if "pixel_range" not in spec.base:
            raise UserError(
                f"{settings.reuse} always takes pixels from -1 to 1. Leave vae.pixel_range out."
            )
        return replace(spec, base=spec.base | {"pixel_range": list(settings.pixel_range)})
    return spec


def check_codebook(vae: Manifest, min_usage: float) -> None:
    num_used = vae.metrics["codes_used"]
    usage = vae.metrics["code_usage"]
    if min_usage and (num_used < 2 or usage < min_usage):
        raise UserError(
            f"The VAE's codebook has collapsed: held-out images use {num_used:.0f} codes, "
            f"{usage:.1%} of those they could, so the transformer was not trained. See "
            f"{vae.files['reconstructions.png'].url}. Lower vae.train.lr, use "
            "vae.model.quantizer=fsq or raise vae.model.kl_weight. If the images really are "
            "that plain, set vae.min_code_usage=0."
        )
