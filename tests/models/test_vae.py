import math
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

from models.autoencoders.vae.model import Vae
from models.autoencoders.vae.quantizers.fsq import Fsq
from models.autoencoders.vae.quantizers.gaussian import Gaussian, hashed_keys
from models.config import VaeConfig
from models.errors import ModelError
from models.latents import LatentSpec
from models.spec import AutoencoderSpec
from tests.models.tiny import randomised

ONE = torch.tensor(1.0)

QUANTIZERS = get_args(get_type_hints(VaeConfig)["quantizer"])


def vae(channels=3, **changes):
    options = {"stages": ((2, 24),), "stack_factor": 2, "num_codes": 32, "code_dim": 8} | changes
    described = AutoencoderSpec(VaeConfig(**options), {"size": 16, "channels": channels})
    return randomised(Vae(described))


def noise_keys(seed, step, rows):
    return hashed_keys((seed, step, row) for row in rows)


def blocks(count=8, side=16, channels=3):
    generator = torch.Generator().manual_seed(0)
    small = 200 * torch.randint(2, (count, side // 4, side // 4, channels), generator=generator)
    return (small + 20).repeat_interleave(4, 1).repeat_interleave(4, 2).to(torch.uint8)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize(("side", "channels"), [(16, 3), (24, 1)])
def test_any_divisible_size_makes_the_round_trip(quantizer, side, channels):
    model = vae(channels, quantizer=quantizer)
    pixels = blocks(2, side, channels)
    codes = model.encode(pixels)
    assert codes.shape == (2, side // 4, side // 4)
    assert (model.decode(codes).shape, model.decode(codes).dtype) == (pixels.shape, torch.uint8)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_the_decoder_is_trained_on_what_the_codes_stand_for(quantizer):
    model = vae(quantizer=quantizer).quantizer
    features = 3 * torch.randn(4, model.input_dim, 5, 5)
    torch.testing.assert_close(model(features, ONE)[0], model.vectors(model.codes(features)))


def test_fsq_reaches_every_code_and_no_other():
    fsq = Fsq(VaeConfig(levels=(4, 3, 2)))
    features = torch.randn(1, 3, 60, 60) * torch.logspace(-1, 3, 60)
    assert fsq.codes(features).unique().tolist() == list(range(24))


@pytest.mark.parametrize(
    "options",
    [{}, {"quantizer": "gumbel"}, {"quantizer": "gumbel", "hard": False, "kl_weight": 1e-3}],
)
def test_it_learns(options):
    torch.manual_seed(0)
    model = vae(**options).train()
    pixels = blocks()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(120):
        model(pixels, ONE * 0.98**step)["loss"].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    error = model.decode(model.encode(pixels)).float() - pixels
    assert error.square().mean() < 0.25 * pixels.float().var()


def test_the_kl_term_is_zero_for_a_uniform_choice_and_log_n_for_a_certain_one():
    gumbel = vae(quantizer="gumbel", kl_weight=1.0).quantizer
    features = torch.zeros(2, 32, 1, 1)
    features[1, 0] = 100
    torch.testing.assert_close(gumbel(features, ONE)[1], torch.tensor([1.0, 32]).log())


def test_the_temperature_anneals_over_its_steps_or_the_whole_run():
    config = VaeConfig(temperature_start=1, temperature=0.2, anneal_steps=10)
    assert [config.temperature_at(s, 0) for s in (0, 5, 99)] == pytest.approx([1, 0.6, 0.2])
    assert VaeConfig(temperature_start=2).temperature_at(3, 0.5) == 1.5


def test_a_channel_that_has_drifted_into_saturation_is_pulled_back():
    quantizer = Fsq(VaeConfig(levels=(5, 5)))
    features = torch.tensor([40.0, 1.0]).view(1, 2, 1, 1).repeat(1, 1, 3, 3).requires_grad_()
    quantizer(features, torch.ones(()))[1].sum().backward()
    assert (features.grad[0, 0] > 0).all()
    assert (features.grad[0, 1] == 0).all()


def test_a_kl_model_learns_and_gives_channels_last_latents():
    torch.manual_seed(0)
    model = vae(type="kl", latent_channels=3, kl_weight=1e-4).train()
    pixels = blocks()[:, :, :12]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(120):
        model(pixels, ONE, noise_keys(0, step, range(8)))["loss"].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    normalisation = model.quantizer.normalisation  # Whatever it is, decoding undoes it.
    normalisation.mean.copy_(torch.tensor([1.0, -2, 3]))
    normalisation.std.copy_(torch.tensor([0.1, 2, 5]))
    latents = model.encode(pixels)
    assert latents.shape == (8, 4, 3, 3)
    error = model.decode(latents).float() - pixels
    assert error.square().mean() < 0.1 * pixels.float().var()


def test_the_gaussians_noise_and_penalty_are_those_of_its_distribution():
    gaussian = Gaussian(VaeConfig(type="kl", latent_channels=2, kl_weight=0.5))
    features = torch.tensor([1.0, -2, 6, 6 + math.log(4)]).view(1, 4, 1, 1).expand(4, 4, 64, 48)
    wanted = torch.distributions.Normal(torch.tensor([1.0, -2]), torch.tensor([1.0, 2]))
    samples, penalty = gaussian(features, ONE, noise_keys(0, 0, range(4)))
    divergence = torch.distributions.kl_divergence(wanted, torch.distributions.Normal(0, 1))
    torch.testing.assert_close(penalty, 0.5 * divergence.sum().expand(4))
    uniform = wanted.cdf(samples.movedim(1, -1))
    assert uniform.histc(8, 0, 1).tolist() == pytest.approx([uniform.numel() / 8] * 8, rel=0.07)

    def drawn(seed, step):
        return wanted.cdf(
            gaussian(features, ONE, noise_keys(seed, step, range(4)))[0].movedim(1, -1)
        )

    others = [drawn(1, 0), drawn(0, 1), *(uniform.roll(1, axis) for axis in range(4))]
    correlations = torch.stack([each.flatten() for each in (uniform, *others)]).corrcoef()[0, 1:]
    assert correlations.abs().max() < 0.036  # Four standard errors, for pairs that occur twice.
    assert torch.equal(gaussian(features[:2], ONE, noise_keys(0, 0, range(2, 4)))[0], samples[2:])


@pytest.mark.parametrize("value", [7e4, -math.inf, math.nan])
def test_continuous_latents_never_overflow_in_silence(value):
    with pytest.raises(ModelError, match="cannot be stored in 16 bits"):
        LatentSpec(8, channels=2).to_stored(np.array([0, value], np.float32))
