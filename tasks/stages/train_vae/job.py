"""Train a VAE, or take one that is reused, and assess it on held-out images."""

from collections.abc import Callable
from dataclasses import replace

from safetensors import safe_open
from torch import Tensor

from infra import storage
from infra.errors import UserError
from infra.images import encode_png
from infra.storage.manifest import Manifest
from models.autoencoders.perceptual import PerceptualTokenizer
from models.interfaces import Autoencoder, count_parameters
from models.io.loading import ModelFiles, create_autoencoder
from models.io.weights import named_tensors
from models.spec import AutoencoderSpec
from tasks.artifacts.bundles import locator
from tasks.artifacts.published import is_published
from tasks.data.shards import ShardSet
from tasks.jobs.host.work import ASSESSED_SAMPLES, Work
from tasks.stages.train_vae.config import VaeSpec
from tasks.stages.train_vae.network import WEIGHTS
from tasks.stages.train_vae.normalisation import normalise_latents
from tasks.stages.train_vae.objective import VaeObjective
from tasks.training.checkpoints import snapshot, store_tensors
from tasks.training.sizing.cost import Cost
from tasks.training.state import load

# Pixels times parameters. That is 64 images of 128 px for Stable Diffusion's autoencoder, or about
# three minutes of one core.
_ASSESSED_ON_A_CPU = 8.8e13
_FEWEST_ASSESSED = 10
_RANGE_SAMPLES = 8
_CLEAR_GAIN = 2  # dB
_RECOGNISABLE = 15  # dB


def make(work: Work, spec: VaeSpec) -> Manifest:
    job = work.job
    settings = spec.stage
    shards = ShardSet.open(job.sources["shards"])
    if settings.reuse:
        files = Manifest.load(job.sources["reuse"]).files
    else:
        files = work.describe(AutoencoderSpec(settings.model, shards.policy.as_json()))
    output = job.manifest(files=files)
    stored = ModelFiles(locator(files))
    tokenizer = create_autoencoder(stored.autoencoder_spec)
    model: Autoencoder | PerceptualTokenizer = tokenizer
    if "network" in job.sources:
        read = _reader(Manifest.load(job.sources["network"]))
        model = PerceptualTokenizer(tokenizer, settings.loss, read)
    config = work.fit(settings.train, Cost(model))
    num_assessed = ASSESSED_SAMPLES
    if tokenizer.spec.base and work.backend.device.type == "cpu":
        num_assessed = _affordable_on_a_cpu(tokenizer)
        config = replace(config, eval_batch_size=1)  # Or the last batch is filled with repeats.
    settings = replace(settings, model=tokenizer.spec.config, train=config)
    objective = VaeObjective(shards, model, settings, spec.seed, work.backend)
    if settings.reuse:
        load(model, stored.autoencoder_weights(), work.backend)
        if is_published(settings.reuse) and not settings.pixel_range:
            _check_pixel_range(tokenizer, stored, objective, work)
    elif count_parameters([model]):
        output = work.train(model, "vae", objective, config, output)
    else:
        output.files.update(store_tensors(job.output, "vae", {}, work.backend.hosts))
    # A model that is reused needs this only if it is a checkpoint of an unfinished run.
    if normalise_latents(model, objective, config, work.backend):
        _replace_weights(output, tokenizer, work)
    output.metrics.update(objective.assess(model, num_assessed))
    output.files.update(work.store("reconstructions.png", encode_png(objective.preview(model))))
    return output


def _replace_weights(output: Manifest, model: Autoencoder, work: Work) -> None:
    """Store the model's tensors as they are now, in place of those that the output names."""
    hosts = work.backend.hosts
    folder = work.job.output
    names = [name for name in output.files if name.startswith(("vae-", "vae.index"))]
    earlier = {output.files.pop(name).url for name in names}
    tensors = snapshot(named_tensors(model), work.backend)
    output.files.update(store_tensors(folder, "vae", tensors, hosts))
    unused = earlier - {file.url for file in output.files.values()}
    for url in unused:
        if hosts.index == 0 and url.startswith(f"{folder}/"):  # A reused model's files stay.
            storage.remove(url)


def _affordable_on_a_cpu(model: Autoencoder) -> int:
    """Return how many images to assess a published model on, since each may take seconds."""
    height, width, _ = model.spec.image_shape
    count = int(_ASSESSED_ON_A_CPU / (height * width * count_parameters([model])))
    return min(max(count, _FEWEST_ASSESSED), ASSESSED_SAMPLES)


def _reader(network: Manifest) -> Callable[[str], Tensor]:
    """Return a reader of the ResNet's tensors, which a classifier stores under a prefix."""
    file = safe_open(locator(network.files)(WEIGHTS), "pt")
    names = {name.removeprefix("resnet."): name for name in file.offset_keys()}
    return lambda name: file.get_tensor(names[name])


def _check_pixel_range(
    model: Autoencoder, stored: ModelFiles, objective: VaeObjective, work: Work
) -> None:
    """Try the other range of pixels, since the wrong guess would silently wash out every image."""
    base = model.spec.base
    if base is None or base["architecture"] != "VQModel":
        return
    pixel_range = [-1 - base["pixel_range"][0], 1]
    other = create_autoencoder(replace(model.spec, base=base | {"pixel_range": pixel_range}))
    load(other, stored.autoencoder_weights(), work.backend)
    ours, theirs = (objective.assess(each, _RANGE_SAMPLES)["psnr"] for each in (model, other))
    if theirs > max(ours + _CLEAR_GAIN, _RECOGNISABLE):
        raise UserError(
            f"{base['name']} gives images back at {ours:.1f} dB from pixels in "
            f"{base['pixel_range']}, and at {theirs:.1f} dB from pixels in {pixel_range}. Say "
            f"which it takes, probably with --set vae.pixel_range=[{pixel_range[0]},1]"
        )
