"""A whole family in one module: float latents of any shape, and a generator that regresses them.

Its generator also has a frozen parameter, and an integer buffer that training changes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from models.autoencoders import AutoencoderKind
from models.config import GeneratorConfig
from models.errors import ModelError
from models.examples import stack_latents
from models.family import ModelFamily
from models.interfaces import Autoencoder, Estimate, Generator, Sampler
from models.latents import LatentSpec

REDUCTION = 4
CHANNELS = 5


class Blocks(Autoencoder):
    """It projects the mean colour of each block of pixels to a few channels, and back."""

    def __init__(self, spec):
        super().__init__(spec)
        self.projection = torch.nn.Parameter(torch.empty(spec.image_shape[2], CHANNELS))

    def initial_value(self, name, shape, generator):
        return torch.eye(*shape)

    def estimate(self, *_):
        return Estimate(1, 1e3, [], [], 1e3)

    def forward(self, pixels, temperature):
        errors = self._expand(self.encode(pixels)) - pixels / 255
        return {"loss": errors.square().mean((1, 2, 3))}

    def encode(self, pixels):
        colours = F.avg_pool2d(pixels.movedim(-1, 1) / 255, REDUCTION).movedim(1, -1)
        return colours @ self.projection

    def decode(self, latents):
        return (self._expand(latents.float()).clamp(0, 1) * 255).round().byte()

    def _expand(self, latents):
        colours = latents @ self.projection.T
        return colours.repeat_interleave(REDUCTION, 1).repeat_interleave(REDUCTION, 2)


@dataclass(frozen=True)
class ToyConfig(GeneratorConfig):
    gain: float = 2.0
    """The value of the frozen parameter."""


class Toy(Generator):
    """An image's latents are the sum of one learned picture for each token of its caption."""

    HAS_GROWN = False

    def __init__(self, spec):
        super().__init__(spec)
        self.pictures = torch.nn.Parameter(torch.empty(spec.text_size + 1, *spec.grid, CHANNELS))
        self.frozen = torch.nn.Parameter(torch.empty(()), requires_grad=False)
        self.register_buffer("num_seen", torch.empty((), dtype=torch.int64))
        if self.HAS_GROWN:
            self.register_buffer("added", torch.empty(()))

    def initial_value(self, name, shape, generator):
        return torch.full(
            shape, {"frozen": self.spec.config.gain, "num_seen": 2**40}.get(name, 0.0)
        )

    def estimate(self, *_):
        return Estimate(self.spec.num_cells, 1e3, [], [], 1e3)

    def words(self, examples):
        words = torch.zeros(len(examples), len(self.pictures))
        for row, example in enumerate(examples):
            words[row, [*example.text.ids, -1]] = 1
        return words

    def predict(self, words):
        return self.frozen * torch.tensordot(words, self.pictures, 1)

    def inputs(self, examples, text_length):
        return self.words(examples), torch.from_numpy(stack_latents(examples)).float()

    def forward(self, words, latents):
        self.num_seen += len(words) * self.training
        loss = (self.predict(words) - latents).square().mean((1, 2, 3))
        return {"loss": loss, "image_loss": loss, "text_loss": 0 * loss}

    def sampler(self, runtime):
        return ToySampler(self, runtime)


class ToySampler(Sampler):
    def images(self, examples, keys, config, start=None):
        return self.model.predict(self.model.words(examples)).detach()


class ToyFamily(ModelFamily):
    config_class = ToyConfig
    noun = "toy"
    loss_id = "squared error of latents"
    autoencoders = {  # noqa: RUF012
        "blocks": AutoencoderKind(lambda *_: LatentSpec(REDUCTION, channels=CHANNELS), Blocks)
    }

    def create(self, spec):
        return Toy(spec)

    def check(self, spec):
        if spec.latents.channels != CHANNELS:
            raise ModelError("A toy needs vae.model.type=blocks.")


FAMILY = ToyFamily()
