"""The rules of promotion, on simulated losses of single images."""

import numpy as np
import pytest

from tasks.evaluation.difference import Difference, Risks
from tasks.evaluation.metrics.junk import junk_warning
from tasks.evaluation.metrics.paired import Losses, Scores
from tasks.evaluation.pairing import DISTANCE, LOSS, Pairing
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.evaluation.promotion.gates import failed_gates
from tasks.evaluation.promotion.rule import weigh

# As measured for small models of Fashion-MNIST, in nats for each token.
MEAN_LOSS, GAIN = 2.0, 0.4
SPREAD_OF_IMAGES, SPREAD_OF_GAINS, SPREAD_OF_MODELS = 0.5, 0.26, 0.08
RISKS = Risks.of(PromoteConfig().margin)


def comparison(rng, num_images, loss_change=0.0, gain=GAIN):
    difficulty = rng.normal(MEAN_LOSS, SPREAD_OF_IMAGES, num_images)
    telling = rng.normal(1, SPREAD_OF_GAINS / GAIN, num_images)  # How much each caption says.

    def model(change, gain):
        own, shuffled = difficulty + change + rng.normal(0, SPREAD_OF_MODELS, (2, num_images))
        return Losses(own, shuffled + gain * telling)

    return model(loss_change, gain), model(0, GAIN)


def pairing(challenger, champion):
    scores = (Scores(each.own, each.gains) for each in (challenger, champion))
    return Pairing("the champion", [Difference(LOSS, *scores, RISKS, 0.01)])


def num_promoted(num_images, present, champions):
    """Of 100 challengers, which differ thus from the champion on the two sets of held-out data."""
    rng, config, count = np.random.default_rng(0), PromoteConfig(), 0
    for _ in range(100):
        pairs = [comparison(rng, num_images, **each) for each in (present, champions)]
        passes = not failed_gates(pairs[0][0].metrics(), config)
        count += passes and weigh(pairing(*each) for each in pairs)[0]
    return count


BETTER, WORSE = {"loss_change": -0.12}, {"loss_change": 0.12}
NO_BETTER = {
    "the same": ({}, {}),
    "worse": (WORSE, WORSE),
    "better on the present data alone": (BETTER, WORSE),
    "better but for its captions": (BETTER, BETTER | {"gain": 0.02}),
    "ignores its captions": (BETTER | {"gain": 0}, BETTER | {"gain": 0}),
}


@pytest.mark.parametrize("num_images", [20, 300])
@pytest.mark.parametrize("kind", NO_BETTER)
def test_of_100_challengers_that_are_no_better_at_most_5_are_promoted(kind, num_images):
    assert num_promoted(num_images, *NO_BETTER[kind]) <= 5


@pytest.mark.parametrize("num_images", [20, 300])
def test_of_100_clearly_better_challengers_at_least_95_are_promoted(num_images):
    assert num_promoted(num_images, BETTER, BETTER) >= 95


def test_one_that_gains_on_new_data_and_is_level_on_the_champions_is_promoted():
    assert num_promoted(300, BETTER, {}) >= 95


@pytest.mark.parametrize("num_images", [20, 300])
def test_a_first_version_that_ignores_its_captions_rarely_passes(num_images):
    rng = np.random.default_rng(0)
    models = [comparison(rng, num_images, gain=0)[0].metrics() for _ in range(1000)]
    assert sum(not failed_gates(each, PromoteConfig()) for each in models) <= 50


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"caption_gain": -0.1}, ["caption_gain"]),
        ({"caption_gain": 0}, ["caption_gain"]),
        ({"caption_gain_error": 0.06, "image_loss_error": 0.4}, ["caption_gain"]),
        ({"caption_gain_error": 0.04, "image_loss_error": 0.6}, ["image_loss"]),
        ({"psnr": 19, "image_loss": float("nan")}, ["psnr", "image_loss"]),
        ({"image_loss": 3.5}, ["image_loss"]),
        ({"psnr_error": 3}, ["psnr"]),
        ({"frechet_distance": 45, "frechet_distance_error": 3}, ["frechet_distance"]),
        ({"frechet_distance": 45, "frechet_distance_error": 2}, []),
        ({"clip_score": 6, "clip_score_error": 0.6}, ["clip_score"]),
        ({"frechet_distance": 90, "clip_score": 4}, ["frechet_distance", "clip_score"]),
    ],
)
def test_gates(changes, failed):
    metrics = {"caption_gain": 0.1, "psnr": 25, "image_loss": 2}
    metrics |= {"frechet_distance": 10, "clip_score": 30} | changes
    limits = {"max_image_loss": 3, "max_frechet_distance": 50, "min_clip_score": 5}
    found = failed_gates(metrics, PromoteConfig(allow_junk=True, min_psnr=20, **limits))
    assert [sentence.split()[1] for sentence in found] == failed


FAINT = {"caption_gain": 0.055, "caption_gain_per_image": 0.88}


@pytest.mark.parametrize(
    ("changes", "sign"),
    [
        ({}, None),
        ({"caption_gain": 0, "caption_gain_per_image": 0}, None),
        (FAINT, "hardly follows its prompts"),
        (FAINT | {"word_gain": 9.4, "word_gain_error": 0.9}, "hardly follows its prompts"),
        (FAINT | {"caption_gain_error": 0.05}, None),
        (FAINT | {"word_gain": 1.2, "word_gain_error": 0.1}, None),
        (FAINT | {"word_gain": 3, "word_gain_error": 2}, None),
        ({"caption_gain": -0.01, "caption_gain_per_image": -0.2, "caption_gain_error": 0.1}, None),
        ({"steps_from_nothing": 10}, "ended at step 10"),
        ({"image_loss": 3.7}, None),
        ({"image_loss": 3.85}, "merely counting codes gives 3.85"),
        ({"image_loss": 3.85, "over_baseline_error": 0.1}, None),
        ({"image_loss": float("nan")}, "merely counting codes"),
        ({"psnr": 12, "psnr_error": 1}, None),
        ({"psnr": 11}, "only 11.0 dB"),
    ],
)
def test_signs_of_junk(changes, sign):
    sound = {"psnr": 17.1, "image_loss": 2, "frequency_loss": 3.85}
    warning = junk_warning(sound | {"caption_gain": 0.41, "caption_gain_per_image": 6.5} | changes)
    assert sign in warning if sign else warning is None


@pytest.mark.parametrize(
    ("losses", "promoted", "how"),
    [
        ([1.7], True, "better"),
        ([1.9, 1.7], False, "too few images to tell"),
        ([2.3], False, "worse"),
        ([1.7, 2.1], True, "too few images to tell"),
        ([1.7, 2.3], False, "worse"),
        ([1.7, float("nan")], False, "worse"),
    ],
)
def test_a_difference_within_the_noise_is_none(losses, promoted, how):
    found = weigh(Pairing("it", [difference(LOSS, each)]) for each in losses)
    assert found.promote == promoted and how in found.reason.rpartition(", so ")[2]


@pytest.mark.parametrize(
    ("distance", "loss", "gain", "promoted"),
    [(1.7, 2, 1, True), (2, 1.7, 1, False), (1.7, 2.3, 1, False), (1.7, 2, 0.1, False)],
)
def test_where_samples_decide_the_loss_and_the_captions_may_veto(distance, loss, gain, promoted):
    found = Pairing("it", [difference(DISTANCE, distance, gain), difference(LOSS, loss)])
    assert weigh(iter([found]))[0] == promoted


def difference(measure, mean, gain=1):
    """From a rival with a mean of 2 and a caption gain of 1. The standard error is 0.1."""
    ours = Scores(mean + np.tile([-1, 1], 50), np.full(100, gain))
    return Difference(measure, ours, Scores(np.full(100, 2), np.ones(100)), RISKS, 0.01)
