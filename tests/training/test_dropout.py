"""Dropout: its masks, and that how a batch is split has no effect on them."""

import numpy as np
import pytest
import torch

from models.examples import Example, Text
from models.layers.dropout import branch, dropout, example_keys
from tests.models.tiny import autoencoder, spec
from tests.training.toy import losses, train

FAMILIES = {"transformer": {}, "flow": {"num_layers": 1, "stages": ((1, 8),)}}
KINDS = [
    ("transformer", "embed_dropout"),
    ("transformer", "attention_dropout"),
    ("transformer", "residual_dropout"),
    ("flow", "embed_dropout"),
    ("flow", "residual_dropout"),
]


@pytest.mark.parametrize(("family", "kind"), KINDS)
def test_losses_and_weights_are_the_same_for_any_microbatch_size(tmp_path, family, kind):
    def trained(name, rate, **changes):
        vae = autoencoder((2, 4), levels=(5, 6))
        described = spec(vae, family, **FAMILIES[family], **{kind: rate})
        # With its usual epsilon, Adam makes a whole step of the rounding in a gradient near zero.
        return train(tmp_path / name, described=described, steps=4, epsilon=1e-5, **changes)

    whole = trained("whole", 0.3)
    assert losses(whole) != pytest.approx(losses(trained("without", 0.0)), abs=1e-4)
    for size, recomputes in [(1, False), (3, True)]:
        split = trained(str(size), 0.3, microbatch_size=size, activation_checkpointing=recomputes)
        assert losses(split) == pytest.approx(losses(whole), abs=1e-5)
        torch.testing.assert_close(split.weights(), whole.weights(), atol=1e-5, rtol=0)


def keys_at(step, seed=0, count=64):
    rows = range(count)
    return example_keys([Example("text_to_image", Text(), noise_key=(seed, step, r)) for r in rows])


def mask(keys, rate):
    """Return [examples, places, channels], with 1 where a value is dropped."""
    return (dropout(torch.ones(len(keys), 48, 96), rate, keys) == 0).double().numpy()


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_everywhere_and_what_is_kept_makes_up_for_the_rest(rate):
    dropped = mask(keys_at(0), rate)
    for axes in [(0, 1, 2), (0, 1), (0, 2), (1, 2)]:
        rates = dropped.mean(axes)
        standard_error = np.sqrt(rate * (1 - rate) * rates.size / dropped.size)
        assert np.abs(rates - rate).max() < 5 * standard_error
    values = dropout(torch.ones(64, 48, 96), rate, keys_at(0)).unique()
    assert values.tolist() == pytest.approx([0, 1 / (1 - rate)])


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_of_other_steps_seeds_layers_and_places_are_uncorrelated(rate):
    keys = keys_at(0)
    first = mask(keys, rate)
    other_keys = [keys_at(1), keys_at(0, seed=1), branch(keys, 0), branch(keys, 1)]
    masks = [first, *(mask(each, rate) for each in other_keys)]
    masks += [np.roll(first, 1, axis) for axis in range(3)]
    correlations = np.corrcoef([each.ravel() for each in masks]) - np.eye(len(masks))
    assert np.abs(correlations).max() < 5 / np.sqrt(first.size)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_two_channels_or_tokens_are_dropped_together(rate):
    by_token = (dropout(torch.ones(1024, 1024), rate, keys_at(0, count=1024)) == 0).numpy()
    for masks in (by_token, by_token.T):
        correlations = np.corrcoef(masks) - np.eye(len(masks))
        assert np.abs(correlations).max() < 7 / np.sqrt(1024)


def test_nothing_is_dropped_without_keys():
    x = torch.ones(2, 3)
    assert dropout(x, 0.5, None) is x
