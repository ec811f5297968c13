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
from models.config import describe
from models.interfaces import ImageTokenizer, count_parameters
from models.io.loading import create_image_tokenizer, empty_vae, open_weights, read_description
from models.io.weights import Locate
from tasks.artifacts.bundles import locator
from tasks.artifacts.published import is_published
from tasks.data.shards import ShardSet
from tasks.jobs.host.work import ASSESSED_SAMPLES, Work
from tasks.stages.train_vae.config import VaeSpec
from tasks.stages.train_vae.network import WEIGHTS
from tasks.stages.train_vae.objective import VaeObjective
from tasks.training.checkpoints import store_tensors
from tasks.training.sizing.cost import Cost
from tasks.training.state import load

_RANGE_SAMPLES = 8
_CLEAR_GAIN, _RECOGNISABLE = 2, 15  # dB


def make(work: Work, spec: VaeSpec) -> Manifest:
    job, settings = work.job, spec.stage
    shards = ShardSet.open(job.sources["shards"])
    if settings.reuse:
        files = Manifest.load(job.sources["reuse"]).files
    else:
        description = {"model": describe(settings.model), "image": shards.policy.as_json()}
        files = work.store("vae.json", storage.to_json(description))
    output, tokenizer = job.manifest(files=files), empty_vae(locator(files))
    model: ImageTokenizer | PerceptualTokenizer = tokenizer
    if "network" in job.sources:
        read = _reader(Manifest.load(job.sources["network"]))
        model = PerceptualTokenizer(tokenizer, shards.policy.channels, settings.loss, read)
    config = work.fit(settings.train, Cost(model, shards.policy.size))
    settings = replace(settings, model=tokenizer.config, train=config)
    objective = VaeObjective(shards, model, settings, spec.seed, work.backend)
    if settings.reuse:
        load(model, open_weights("vae", locator(files)), work.backend)
        if is_published(settings.reuse) and not settings.pixel_range:
            _check_pixel_range(tokenizer, locator(files), objective, work)
    elif count_parameters([model]):
        output = work.train(model, "vae", objective, config, output)
    else:
        output.files.update(store_tensors(job.output, "vae", {}, work.backend.hosts))
    output.metrics.update(objective.assess(model, ASSESSED_SAMPLES))
    output.files.update(work.store("reconstructions.png", encode_png(objective.preview(model))))
    return output


def _reader(network: Manifest) -> Callable[[str], Tensor]:
    """A classifier's checkpoint has the same tensors under a prefix."""
    file = safe_open(locator(network.files)(WEIGHTS), "pt")
    names = {name.removeprefix("resnet."): name for name in file.offset_keys()}
    return lambda name: file.get_tensor(names[name])


def _check_pixel_range(
    model: ImageTokenizer, locate: Locate, objective: VaeObjective, work: Work
) -> None:
    """The range is a guess, and the wrong one would wash out every image without any error."""
    description = read_description("vae", locate)
    base = description["base"]
    if base["library"] != "diffusers":
        return
    pixel_range = [-1 - base["pixel_range"][0], 1]
    channels = description["image"]["channels"]
    other = create_image_tokenizer(model.config, channels, base | {"pixel_range": pixel_range})
    load(other, open_weights("vae", locate), work.backend)
    ours, theirs = (objective.assess(each, _RANGE_SAMPLES)["psnr"] for each in (model, other))
    if theirs > max(ours + _CLEAR_GAIN, _RECOGNISABLE):
        raise UserError(
            f"{base['name']} gives images back at {ours:.1f} dB from pixels in "
            f"{base['pixel_range']}, and at {theirs:.1f} dB from pixels in {pixel_range}. Say "
            f"which it takes, probably with --set vae.pixel_range=[{pixel_range[0]},1]"
        )
