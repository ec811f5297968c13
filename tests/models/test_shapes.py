"""Both families on latents that are not square, and a flow model on plain floats."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from infra.devices.backends import Backend
from models.autoencoders import KINDS, AutoencoderKind
from models.config import SamplingConfig
from models.examples import Example, Text
from models.interfaces import Runtime, Start
from models.io.loading import create_generator
from models.latents import LatentSpec
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep
from tests.models.tiny import CONDITIONED, autoencoder, spec

KEYS = [(0, index) for index in range(16)]
UNGUIDED = SamplingConfig(guidance=1)


def sampler_trained_on(described, examples, num_steps):
    described.check()
    model = create_generator(described)
    backend = Backend.on("cpu")
    config = TrainConfig(batch_size=len(examples), optimizer="muon")
    step = TrainStep(TrainState.allocate(model, config, backend), config, backend, 0)
    initialise(model, 0, backend)
    for number in range(num_steps):
        batch = [replace(each, noise_key=(number, row)) for row, each in enumerate(examples)]
        step([model.inputs(batch, None)], 0.03 * (1 - number / num_steps))
    return model.eval().sampler(Runtime())


def traced(pattern):
    """Return an example whose edge map marks the cells that hold code 29. The others hold 0."""
    condition = np.zeros((2 * pattern.shape[0], 2 * pattern.shape[1], 4), np.int8)
    condition[..., -1] = 127 * pattern.repeat(2, 0).repeat(2, 1)
    return Example("edges_to_image", Text(), 29 * pattern, condition=condition)


@pytest.mark.parametrize("grid", [(2, 6), (6, 2)])
@pytest.mark.parametrize(
    ("family", "settings"), [("transformer", {}), ("flow", {"stages": ((1, 16),)})]
)
def test_a_condition_is_followed_cell_by_cell_on_oblong_latents(family, settings, grid):
    described = spec(
        autoencoder(grid, levels=(5, 6)), family, CONDITIONED, num_layers=1, **settings
    )
    seen, new = np.split(np.random.default_rng(0).integers(2, size=(48, *grid)), [32])
    sampler = sampler_trained_on(described, [traced(each) for each in seen], 80)
    prompts = [replace(traced(each), latents=None) for each in new]
    drawn = sampler.images(prompts, KEYS, UNGUIDED)
    assert drawn.shape == new.shape
    assert (drawn.numpy() == 29 * new).mean() > 0.9

    kept = torch.from_numpy(seen[:16] == 1)
    start = Start(torch.full_like(drawn, 7), kept)
    redrawn = sampler.images(prompts, KEYS, UNGUIDED, start)
    assert (redrawn[kept] == 7).all()


def test_a_flow_model_learns_floats_that_have_no_levels_and_no_range(monkeypatch):
    """Normalised, the two images lie at -2 and 2.5, where latents with levels would be clipped."""
    latents = LatentSpec(reduction=2, channels=2, mean=10.0, std=4.0)
    monkeypatch.setitem(KINDS, "floats", AutoencoderKind(lambda *_: latents, create=None))
    described = spec(autoencoder((2, 4), type="floats"), "flow", num_layers=1)
    values = [2.0, 20.0]
    examples = [
        Example("text_to_image", Text([word]), np.full((2, 4, 2), value, latents.dtype))
        for word, value in enumerate(values)
    ]
    sampler = sampler_trained_on(described, examples * 8, 150)
    for example, value in zip(examples, values, strict=True):
        drawn = sampler.images([example] * 16, KEYS, UNGUIDED)
        assert (drawn.shape, drawn.dtype) == ((16, 2, 4, 2), torch.float32)
        assert (drawn - value).abs().mean() < 1

    # Stored latents are float16, and what is kept of them must come back exactly.
    stored = torch.full((16, 2, 4, 2), 20.0, dtype=torch.float16)
    kept = torch.zeros(16, 2, 4, dtype=torch.bool)
    kept[:, 0] = True
    redrawn = sampler.images([examples[1]] * 16, KEYS, UNGUIDED, Start(stored, kept))
    assert (redrawn[:, 0] == 20).all()
    assert (redrawn[:, 1] - 20).abs().mean() < 1
