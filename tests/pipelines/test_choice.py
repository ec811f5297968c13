"""Which checkpoint is chosen, from readings whose right answer is known."""

from dataclasses import replace

import numpy as np
import pytest

from tasks.evaluation.difference import Difference, Risks
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.subject.choice import Choice
from tasks.evaluation.subject.config import ChooseConfig
from tasks.evaluation.subject.measures import Readings, Scale

STEPS = [130, 200, 300, 440, 670, 1000]
RISING = [0.1, 0.3, 0.6, 0.8, 0.82, 0.82]


def readings(likeness=0.0, following=1.0, drift=0.0, copying=0.0, seed=0, seeds=2, noise=0.005):
    """The base's cosine is 0.3, and that of the real images 0.8."""
    rng = np.random.default_rng(seed)
    return Readings(
        rng.normal(0.3 + 0.5 * likeness, noise, (5, seeds)),
        rng.normal(0.3 + 0.5 * drift, noise, (2, seeds)),
        rng.normal(0.1 * following, noise / 5, (4, seeds)),
        np.arange(5 * seeds).reshape(5, seeds) < 5 * seeds * copying,
    )


def choice(likeness=RISING, losses=None, base=None, **faults):
    rows = [
        readings(each, seed=place + 1, **{name: curve[place] for name, curve in faults.items()})
        for place, each in enumerate(likeness)
    ]
    scale = Scale(base or readings(), 0.8)
    return Choice(STEPS, scale, rows, losses and np.array(losses))


def test_measures_are_shares_of_what_the_base_and_the_images_set():
    found = Scale(readings(), 0.8).measures(readings(0.6, 0.5, 0.4, 0.2, seed=1))
    assert found._replace(likeness_error=0) == pytest.approx((0.6, 0, 0.5, 0.4, 0.2, 0), abs=0.02)
    assert found.merit == pytest.approx(0.6 * 0.5 * 0.8 * 0.8, abs=0.02)


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"following": [1, 1, 1, 1, 0.6, 0.3]}, "step 1,000 follows new scenes 30% as well"),
        ({"copying": [0, 0, 0, 0, 0.3, 0.7]}, "step 1,000 copies a training image in 70%"),
        ({"drift": [0, 0, 0, 0, 0.5, 0.8]}, "step 1,000 has drifted"),
        ({"losses": [1.0, 0.9, 0.85, 0.8, 0.8, 0.9, 1.0]}, "step 1,000 has a higher held-out loss"),
    ],
)
def test_each_fault_alone_moves_the_choice_and_is_named(faults, words):
    found = choice(**faults)
    assert (found.step, found.length) == (440, "too long")
    assert words in found.reason and "step 130 has come" in found.reason
    assert found.reason.count(".") == 1
    assert "dalle.train.steps=670" in found.advice


def test_a_likeness_that_has_levelled_off_is_about_right():
    found = choice()
    assert (found.step, found.length) == (440, "about right")
    assert found.reason.endswith("step 1,000 is no better.")


def test_likeness_that_is_bought_with_faults_is_no_reason_to_train_on():
    found = choice([0.2, 0.4, 0.4, 0.45, 0.55, 0.7], following=[1, 1, 1, 0.9, 0.75, 0.6])
    assert (found.step, found.length) == (200, "too long")


def test_a_likeness_that_still_rises_is_too_short():
    found = choice([0.02, 0.05, 0.1, 0.15, 0.3, 0.5])
    assert (found.step, found.length) == (1000, "too short")
    assert "still rising" in found.advice


def test_without_any_likeness_the_loss_chooses():
    nothing = [-0.02] * 6
    assert (choice(nothing).step, choice(nothing).length) == (1000, "too short")
    assert "never rose" in choice(nothing).advice
    assert choice(nothing, losses=[1, 0.9, 0.8, 0.7, 0.8, 0.9, 1]).step == 300


def test_a_base_that_ignores_the_scenes_leaves_them_out_of_the_choice():
    found = choice(base=readings(following=-0.01), following=[1, 1, 1, 1, 0, 0])
    assert not found.scale.can_judge_scenes
    assert {each.prompt_following for each in found.measures} == {1}


def test_equal_models_are_seldom_called_better_and_a_clear_gain_is():
    def is_better(likeness, trial):
        def drawn(likeness, number):
            return readings(likeness, 0.8, 0.2, seed=3 * trial + number, seeds=8, noise=0.08)

        scale = Scale(readings(seed=3 * trial, seeds=8, noise=0.08), 0.8)
        models = drawn(likeness, 1), drawn(0.5, 2)
        scores = [Scores(-scale.merit_by_seed(each), np.zeros(8)) for each in models]
        return Difference("merit", *scores, Risks.of(2), 0.1).outcome == "better"

    assert np.mean([is_better(0.5, trial) for trial in range(300)]) <= 0.04
    assert np.mean([is_better(0.75, trial) for trial in range(50)]) >= 0.8


@pytest.mark.parametrize(
    ("trigger", "kind"), [("sks dog", "dog"), ("Ann Lee", None), ("ohwx", None), (None, None)]
)
def test_the_class_is_read_off_a_trigger_only_where_that_is_plain(trigger, kind):
    assert ChooseConfig().class_of(trigger) == kind
    assert ChooseConfig(subject_class="cat").class_of(trigger) == "cat"


def test_among_equal_merits_the_loss_decides_or_else_whether_the_parent_was_tuned():
    level = [0.8] * 6
    assert choice(level).step == 130
    assert replace(choice(level), has_tuned_parent=True).step == 1000
    assert choice(level, losses=[1, 0.8, 0.798, 0.796, 0.794, 0.79, 0.792]).step == 670


def test_a_run_that_did_harm_is_not_told_to_train_on():
    falling = [-0.02, -0.01, -0.2, -0.3, -0.5, -0.6]
    for losses, step in [(None, 200), ([1, 1.1, 1.5, 2, 3, 4, 5], 130)]:
        found = choice(falling, losses=losses)
        assert (found.step, found.length) == (step, "ruined")
        assert "Lower dalle.train.lr" in found.advice
    overfitted = choice([-0.02] * 6, losses=[1, 0.9, 0.8, 0.85, 0.9, 0.95, 1.1])
    assert (overfitted.step, overfitted.length) == (200, "too long")


def test_a_loss_that_is_no_number_counts_as_the_worst():
    for likeness in (RISING, [-0.02] * 6):
        found = choice(likeness, losses=[1, 0.9, 0.85, 0.82, 0.8, 0.8, np.nan])
        assert found.step == 440
        assert found.measures[-1].overfitting == 1
