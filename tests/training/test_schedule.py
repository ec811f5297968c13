import pytest

from tasks.training.config import TrainConfig
from tasks.training.schedule import Schedule


def schedule(**options):
    return Schedule(TrainConfig(lr=1.0, batch_size=10, **options), num_samples=1000)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("cosine", [0.868, 0.55, 0.1]), ("linear", [0.775, 0.55, 0.1]), ("constant", [1, 1, 1])],
)
def test_the_rate_warms_up_and_decays(decay, rates):
    lr = schedule(steps=1000, warmup_steps=10, decay=decay).lr
    assert [lr(0, 0), lr(4, 0)] == pytest.approx([0.1, 0.5], abs=0.01)
    assert [lr(step, 0) for step in (250, 500, 1000)] == pytest.approx(rates, abs=0.001)


def test_a_late_decay_holds_the_peak_until_the_last_two_fifths():
    lr = schedule(steps=1000, warmup_steps=10, decay="late").lr
    assert [lr(step, 0) for step in (600, 800, 1000)] == pytest.approx([1, 0.55, 0.1])


def test_a_short_run_still_reaches_its_peak():
    assert schedule(steps=50, warmup_steps=3000, decay="constant").lr(9, 0) == 1


def test_the_shortest_length_holds():
    assert schedule(steps=500, epochs=2).total_steps(0, 0) == 200
    assert schedule(steps=500, hours=1).progress(50, 1800) == 0.5
    assert schedule(hours=1).total_steps(50, 1800) == 100
    assert schedule(hours=1).total_steps(0, 0) is None
