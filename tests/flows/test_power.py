"""What a comparison concludes, and how often it errs, on simulated losses of single images."""

import re

import numpy as np
import pytest

from tasks.evaluation.difference import Risks
from tasks.evaluation.measurement import FIRST_LOOK, SECOND_LOOK
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.pairing import Pairing, loss_difference
from tasks.evaluation.promotion.rule import weigh

CLASSES = {f"class {number}": np.arange(number, 200, 10) for number in range(10)}


def pairing(rises, num_tries=1, levels=0, classes=None):
    """Pair a model whose loss on each image is higher by these shares with its rival."""
    theirs = Scores(np.full(len(rises), 2.0), np.zeros(len(rises)))
    ours = theirs._replace(values=theirs.values * (1 + rises))
    found = loss_difference(ours, theirs, Risks.of(2, num_tries), levels)
    return Pairing("the champion", [found], found.worse_classes(classes or {}), levels)


def exactly(mean, spread, count):
    return mean + spread * np.tile([-1, 1], count // 2)


@pytest.mark.parametrize(
    ("mean", "spread", "count", "words"),
    [
        (-0.01, 0.02, 400, "That is -1.00%, or between -1.20% and -0.80%, so it is better."),
        (0.01, 0.02, 400, "That is +1.00%, or between +0.80% and +1.20%, so it is worse."),
        (0.001, 0.02, 400, "so it is the same to within 0.30%."),
        (0, 0, 400, "so it is the same to within 0.00%."),
        (-0.005, 0.05, 20, "too few images to tell. About 210 would show a gain of 1%."),
        (np.nan, 0.02, 20, "That is no number, so it is worse."),
    ],
)
def test_it_says_which_it_is_with_the_interval(mean, spread, count, words):
    assert pairing(exactly(mean, spread, count)).in_words("images").endswith(words)


def test_as_many_images_as_it_asks_for_find_the_gain_four_times_in_five():
    rng = np.random.default_rng(0)
    said = pairing(exactly(0, 0.05, 20)).in_words("images")
    count = int(re.search(r"About (\d+)", said)[1])
    found = [pairing(rng.normal(-0.01, 0.05, count)).is_better for _ in range(1000)]
    assert 0.77 < np.mean(found) < 0.87


def judged(rng, count, num_tries=1):
    """Compare equal models, whose difference is all noise that more levels would lessen."""
    for look in (FIRST_LOOK, SECOND_LOOK):
        found = pairing(rng.normal(0, look.levels**-0.5, count), num_tries, look.levels)
        if not found.is_close:
            break
    return found


@pytest.mark.parametrize("count", [4, 200])
def test_a_second_look_does_not_raise_the_error_rate(count):
    rng = np.random.default_rng(0)
    found = [judged(rng, count) for _ in range(8000)]
    assert np.mean([each.levels == SECOND_LOOK.levels for each in found]) > 0.95
    assert 0.015 < np.mean([each.is_better for each in found]) < 0.027


def test_any_number_of_tries_together_take_under_five_in_a_hundred():
    assert sum(Risks.of(2, tries).better for tries in range(1, 10_000)) < 0.05
    rng = np.random.default_rng(0)
    months = [
        any(pairing(rng.normal(0, 0.02, 30), tries).is_better for tries in range(1, 31))
        for _ in range(500)
    ]
    assert 0.02 < np.mean(months) < 0.07


def test_steps_within_the_noise_do_not_add_up_to_a_worse_champion():
    """Each challenger gains on the new data, and loses 0.1% on the old, where noise is 0.28%."""
    present, step = pairing(exactly(-0.01, 0.02, 200)), pairing(exactly(0.001, 0.02, 200))
    first = weigh(iter([present, step]))
    second = weigh(iter([present, step]), first.ground_lost)
    third = weigh(iter([present, step]), second.ground_lost)
    assert (first.promote, second.promote, third.promote) == (True, True, False)
    assert "have already lost 0.20% on the earlier data" in third.reason
    assert weigh(iter([present, present]), second.ground_lost)[::2] == (True, 0)


@pytest.mark.parametrize(("rise", "promoted"), [(0.03, True), (0.1, False)])
def test_a_worse_class_is_named_and_one_that_has_collapsed_holds_it_back(rise, promoted):
    rises = np.random.default_rng(0).normal(-0.03, 0.02, 200)
    rises[CLASSES["class 3"]] += 0.03 + rise
    found = pairing(rises, classes=CLASSES)
    assert found.is_better and [each.name for each in found.worse_classes] == ["class 3"]
    decided = weigh(iter([found]))
    assert decided.promote == promoted and "on the 20 images of class 3" in decided.reason


def test_chance_seldom_names_a_class():
    rng = np.random.default_rng(0)
    found = [pairing(rng.normal(0, 0.1, 200), classes=CLASSES).worse_classes for _ in range(500)]
    assert np.mean(list(map(bool, found))) < 0.035
