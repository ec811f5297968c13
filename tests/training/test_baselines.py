import numpy as np
import pytest
import torch

from models.generators.flow.baseline import linear_filter_losses
from models.generators.flow.batches import Batch
from tasks.evaluation.metrics.paired import standard_error
from tasks.evaluation.metrics.word_gains import word_gains
from tests.models.tiny import autoencoder, transformer


def test_counting_uniform_codes_gives_the_log_of_their_number():
    train, held_out = np.random.default_rng(0).integers(20, size=(2, 500, 4, 4))
    losses = transformer(autoencoder((4, 4), num_codes=20)).baseline_losses(train, held_out)
    assert losses["frequency_loss"].mean() == pytest.approx(np.log(20), abs=0.01)


def test_words_gain_only_where_they_say_something_about_the_codes():
    rng = np.random.default_rng(0)
    kinds = rng.integers(2, size=300)
    codes = rng.integers(10, size=(300, 16)) + 5 * kinds[:, None]
    assert word_gains(codes, [f"A {'cat' if each else 'dog'}." for each in kinds]).mean() > 3
    for captions in (rng.choice(["a cat", "a dog"], 300), [f"IMG_{n}" for n in range(300)]):
        gains = word_gains(codes, captions)
        assert gains.mean() <= 2 * standard_error(gains)  # Both are 0 if no word counts.


def test_the_filters_loss_on_white_noise_is_that_of_the_formula():
    train, clean, noise = np.random.default_rng(0).normal(size=(3, 200, 8, 8, 3))
    tensors = map(torch.from_numpy, [2 + clean / 2, noise, np.full(200, 0.6)])
    losses = linear_filter_losses(2 + train / 2, Batch(None, *tensors, None, None))
    assert losses.mean() == pytest.approx(0.25 / (0.4**2 * 0.25 + 0.6**2), rel=0.03)
