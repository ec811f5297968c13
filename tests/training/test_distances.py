import numpy as np
import pytest
import torch
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

from tasks.evaluation.metrics.distances import (
    caption_gains,
    frechet_distance,
    frechet_error,
    kernel_distance,
    kernel_distance_by_image,
    precision_and_recall,
)


class AsTheyAre(torch.nn.Identity):
    num_features = 12


def features(count, seed, shift=0.0):
    uniforms = np.random.default_rng(seed)
    return uniforms.normal(shift, size=(count, 12)) @ np.random.default_rng(round(shift)).random(
        (12, 12)
    )


@pytest.mark.parametrize("count", [8, 200])
def test_distances_equal_those_of_torchmetrics(count):
    real = features(count, 0)
    fake = features(count, 1, shift=1)
    frechet = FrechetInceptionDistance(AsTheyAre())
    kernel = KernelInceptionDistance(AsTheyAre(), subsets=1, subset_size=count)
    for metric in (frechet, kernel):
        metric.update(torch.from_numpy(real), real=True)
        metric.update(torch.from_numpy(fake), real=False)
    assert frechet_distance(fake, real) == pytest.approx(frechet.compute().item(), rel=1e-6)
    assert kernel_distance(fake, real) == pytest.approx(kernel.compute()[0].item(), rel=1e-9)


def test_each_images_value_is_the_jackknifes():
    samples, originals = features(30, 1, 0.4), features(30, 0)
    found = kernel_distance_by_image(samples, originals)
    without = np.array(
        [kernel_distance(np.delete(samples, n, 0), np.delete(originals, n, 0)) for n in range(30)]
    )
    assert found.mean() == pytest.approx(kernel_distance(samples, originals))
    assert found - found.mean() == pytest.approx(29 * (without.mean() - without))


def test_those_values_tell_a_real_difference_from_noise():
    def standard_errors(shift):
        found = kernel_distance_by_image(features(800, 1, shift), features(800, 0))
        return abs(found.mean()) / (found.std(ddof=1) / len(found) ** 0.5)

    assert standard_errors(0) < 2 < standard_errors(0.4)


def test_precision_falls_with_junk_and_recall_with_lost_variety():
    random = np.random.default_rng(0)
    near, far = (random.normal(centre, size=(2, 600, 4)) for centre in (0, 50))
    both = np.concatenate([near[1], far[1]])
    assert min(precision_and_recall(*near)) > 0.9
    assert precision_and_recall(near[0], both) == pytest.approx((0.95, 0.48), abs=0.05)
    assert precision_and_recall(both, near[0]) == pytest.approx((0.48, 0.95), abs=0.05)


@pytest.mark.parametrize("count", [10, 200])
def test_the_frechet_distances_error_is_about_its_spread_between_draws(count):
    draws = [(features(count, seed, shift=0.4), features(count, 100 + seed)) for seed in range(60)]
    spread = np.std([frechet_distance(*each) for each in draws])
    assert 0.8 * spread < np.mean([frechet_error(*each) for each in draws]) < 1.6 * spread


def test_samples_that_ignore_their_captions_have_no_gain_although_their_distance_is_the_same():
    originals = features(400, 0)
    faithful = originals + 0.5 * features(400, 1)
    shuffled = np.random.default_rng(2).permutation(faithful)
    distance = kernel_distance(faithful, originals)
    assert kernel_distance(shuffled, originals) == pytest.approx(distance)
    assert caption_gains(faithful, originals).mean() > 0.7
    assert abs(caption_gains(shuffled, originals).mean()) < 0.1
