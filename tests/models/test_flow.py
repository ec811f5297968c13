"""The flow model: its noise, its sampler against known answers, and what it learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from infra.devices.backends import Backend
from infra.devices.mesh import Mesh
from models.autoencoders.vae.quantizers.fsq import Fsq
from models.config import SamplingConfig, VaeConfig
from models.examples import STATES, Example, Text
from models.generators.flow.sampling import FlowSampler
from models.interfaces import Runtime, Start
from models.io.loading import create_autoencoder, create_generator
from models.latents import LatentSpec
from models.spec import AutoencoderSpec
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import Cost
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep
from tests.models.tiny import autoencoder, flow, plain_attention, spec

FSQ = autoencoder((4, 4), levels=(5, 3, 2))
CONTINUOUS = autoencoder((8, 8), type="kl")


def examples(lengths):
    rng = np.random.default_rng(0)
    texts = (rng.integers(20, size=n).tolist() for n in lengths)
    return [Example("text_to_image", Text(text), rng.integers(30, size=(4, 4))) for text in texts]


def losses(model, batch, text_length=None):
    return model(*model.inputs(batch, text_length))["loss"]


def test_latents_are_the_vectors_that_the_decoder_gets():
    codes = torch.arange(30).view(1, 5, 6)
    latents = LatentSpec.fsq(1, (5, 3, 2))
    floats = latents.to_floats(codes.numpy())
    vectors = Fsq(VaeConfig(levels=(5, 3, 2))).vectors(codes).movedim(1, -1)
    assert np.allclose(floats, vectors.numpy())
    assert np.array_equal(latents.from_floats(1.1 * floats), codes.numpy())


def pixel_autoencoder(side, channels):
    return AutoencoderSpec(VaeConfig(type="pixels"), {"size": side, "channels": channels})


@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_are_their_own_latents_and_lose_nothing(channels):
    model = create_autoencoder(pixel_autoencoder(16, channels))
    pixels = torch.randint(256, (2, 16, 16, channels), dtype=torch.uint8)
    latents = model.encode(pixels)
    assert model.decode(latents).equal(pixels)
    assert model.spec.latents.dtype == np.uint8
    floats = model.vectors(latents.numpy())
    assert floats.allclose(pixels / 127.5 - 1, atol=1e-6)
    assert np.array_equal(model.spec.latents.from_floats(floats.numpy()), pixels.numpy())


def test_a_loss_depends_on_neither_its_neighbours_nor_padding():
    model = flow(FSQ)
    batch = examples([0, 5, 2])
    alone = torch.cat([losses(model, [each]) for each in batch])
    assert losses(model, batch).allclose(alone, atol=1e-5)
    assert losses(model, batch, 9).allclose(alone, atol=1e-5)


def test_held_out_noise_follows_the_image_and_training_noise_the_key():
    model = flow(FSQ)
    (example,) = examples([3])
    (held_out,) = model.inputs([example, replace(example, text=Text([1]))], None)
    assert held_out.noise[0].equal(held_out.noise[1])
    assert not held_out.kept.any()
    (training,) = model.inputs(
        [replace(example, noise_key=(0, 7, row)) for row in range(400)], None
    )
    assert len(training.sigma.unique()) == 400
    assert 0.05 < training.kept.flatten(1).any(1).float().mean() < 0.15


def test_held_out_noise_of_continuous_latents_outlasts_their_rounding():
    model = flow(CONTINUOUS)
    rng = np.random.default_rng(0)
    exact = rng.standard_normal(CONTINUOUS.latents.zeros(100, 8, 8).shape, np.float32)
    encoded_again = exact + 1e-6 * rng.standard_normal(exact.shape, np.float32)
    first, again, stored = (
        model.inputs([Example("text_to_image", Text(), each) for each in latents], None)[0].sigma
        for latents in (exact, encoded_again, exact.astype(np.float16))
    )
    assert len(first.unique()) == 100
    assert again.equal(first)
    assert (stored == first).sum() >= 97


def test_continuous_latents_are_clipped_neither_in_the_loss_nor_in_drawing():
    model = flow(CONTINUOUS)
    latents = CONTINUOUS.latents.zeros(8, 8) + 4
    (batch,) = model.inputs([Example("text_to_image", Text([1]), latents)], None)
    noisy = batch.clean.lerp(batch.noise, batch.sigma)
    denoised = model.denoise(noisy, batch.sigma, batch.kept, batch.prompts)
    velocity = (noisy - denoised) / batch.sigma
    assert denoised.max() > 1
    assert model(batch)["loss"].allclose((velocity - (batch.noise - batch.clean)).square().mean())

    prompt = Example("text_to_image", Text([1]))
    start = Start(batch.clean, batch.kept[..., 0], strength=0.02)
    drawn = model.sampler(Runtime()).images([prompt], [(0, 0)], SamplingConfig(2, steps=4), start)
    assert (drawn - batch.clean).abs().max() < 0.5


def test_the_order_of_words_matters():
    model = flow(FSQ)
    (example,) = examples([3])
    forwards, backwards = losses(model, [replace(example, text=Text(t)) for t in ([1, 2], [2, 1])])
    assert abs(forwards - backwards) > 1e-4


def test_an_encoders_states_are_read_in_place_of_the_ids():
    model = flow(FSQ, text_encoder={"shape": [5, 6]})
    (example,) = examples([1])
    states = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)
    first, second = ({STATES: each} for each in states)
    texts = [Text([1], first), Text([2, 3], first), Text([1], second), Text()]
    batch = [replace(example, text=text) for text in texts]
    first, other_ids, other_states, _ = found = losses(model, batch)
    assert first.allclose(other_ids) and abs(first - other_states) > 1e-4
    assert losses(model, batch, 2).allclose(found, atol=1e-5)


class Gaussian(torch.nn.Module):
    """The exact denoiser for values around a tenth of the text's length, give or take 0.1."""

    spec = spec(pixel_autoencoder(32, 1), "flow")

    def clip(self, values):
        return values.clamp(-1, 1)

    def __init__(self):
        super().__init__()
        self.std = torch.nn.Parameter(torch.tensor(0.1))

    def denoise(self, noisy, sigma, kept, prompts):
        mean = (prompts.mask.sum(1).view(-1, 1, 1, 1) - 1) / 10
        sigma = sigma.view(-1, 1, 1, 1)
        gain = (1 - sigma) * self.std**2 / (((1 - sigma) * self.std) ** 2 + sigma**2)
        return mean + gain * (noisy - (1 - sigma) * mean)


@pytest.mark.parametrize(
    ("guidance", "negative", "mean"), [(1, None, 0.2), (2, None, 0.4), (2, [7] * 5, -0.1)]
)
def test_the_sampler_reaches_the_distribution_of_an_exact_denoiser(guidance, negative, mean):
    negative = negative and Example("text_to_image", Text(negative))
    prompt = Example("text_to_image", Text([1, 2]), negative=negative)
    config = SamplingConfig(guidance, steps=64)
    codes = FlowSampler(Gaussian(), Runtime()).images(
        [prompt] * 8, [(0, n) for n in range(8)], config
    )
    values = codes / 127.5 - 1
    assert values.mean().item() == pytest.approx(mean, abs=0.005)
    assert values.std().item() == pytest.approx(0.1, abs=0.005)


def test_it_learns_to_follow_its_caption_and_what_is_kept():
    """An image is all one colour. Word 0 means code 0, and word 1 either 14 or 29."""
    backend = Backend.on("cpu")
    config = TrainConfig(batch_size=24, optimizer="muon")
    model = create_generator(spec(FSQ, "flow", num_layers=1, patch_size=2))
    step = TrainStep(TrainState.allocate(model, config, backend), config, backend, 0)
    initialise(model, 0, backend)
    data = [
        Example("text_to_image", Text([min(n, 1)]), np.full((4, 4), n)) for n in (0, 14, 29)
    ] * 8
    for number in range(200):
        batch = [replace(each, noise_key=(number, row)) for row, each in enumerate(data)]
        step([model.inputs(batch, None)], 0.02 * (1 - number / 200))
    draws = [(0, n) for n in range(24)]
    sampling = SamplingConfig(1)
    sampler = model.sampler(Runtime())

    def shares(word, given=None):
        drawn = sampler.images([data[word]] * 24, draws, sampling, given)
        return [(drawn[:, 2:] == code).float().mean() for code in (0, 14, 29)]

    assert shares(0)[0] > 0.9
    assert min(shares(1)[1:]) > 0.2
    top = torch.tensor([29, 29, -1, -1]).view(1, 4, 1).expand(24, 4, 4)
    assert shares(1, Start(top.clamp(min=0), top >= 0))[2] > 0.9


@pytest.mark.parametrize("stages", [(), ((1, 16), (2, 32))])
def test_the_estimates_are_near_what_torch_counts(stages):
    pixels = pixel_autoencoder(32, 3)
    model = flow(pixels, width=64, num_layers=2, patch_size=2, stages=stages)
    kept = {}
    inputs = model.inputs(
        [Example("text_to_image", Text([1] * 10), pixels.latents.zeros(32, 32))] * 2, None
    )
    with FlopCounterMode(display=False) as counter, plain_attention():
        model(*inputs)["loss"].sum().backward()
    assert model.estimate(10).flops == pytest.approx(counter.get_total_flops() / 2, rel=0.02)

    def keep(tensor):
        return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        model(*inputs)
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    measured = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights)
    cost = Cost(model, 10)
    assert measured <= 2 * cost.memory(TrainConfig(), Mesh(), False).per_sample <= 1.7 * measured
    assert model.spec.family.min_parameters(model.spec) <= cost.num_parameters
