"""What XLA's programs hold, with the flash attention wrapper attached."""

import os

import numpy as np
import pytest

from tests.devices.programs import ROWS
from tests.devices.support import needs_xla, play

pytestmark = [needs_xla, pytest.mark.slow]

STEPS = {
    "transformer": ("partitioned", (1, 4, 1), {"vae": None}),
    "transformer_model": ("partitioned", (1, 2, 2), {"vae": None}),
    "fsq": ("partitioned", (1, 4, 1), {"vae": "fsq"}),
    "gumbel": ("partitioned", (1, 4, 1), {"vae": "gumbel"}),
}
OTHERS = {name: (name, (1, 2, 2), {}) for name in ("noise", "lowerings", "odd_shapes")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    flags = f"--xla_dump_to={folder}/dumps --xla_dump_hlo_pass_re=spmd-partitioning"
    found = play("tpu", 1, folder, STEPS | OTHERS, XLA_FLAGS=f"{os.environ['XLA_FLAGS']} {flags}")
    return {name: first for name, (first,) in found.items()}


@pytest.mark.parametrize("name", STEPS)
def test_no_device_gathers_or_makes_anything_for_the_whole_batch(results, name):
    own_rows = ROWS // STEPS[name][1][1]
    shapes = [(operation, shape) for operation, shape in results[name] if len(shape) > 1]
    assert any(shape[0] == own_rows for _, shape in shapes)
    assert any(operation == "all-gather" for operation, _ in shapes)  # Of weights.
    assert [each for each in shapes if ROWS in each[1]] == []
    flattened = {ROWS * length for length in (9, 20)}  # With a grid or a caption, or a sequence.
    gathered = [shape for operation, shape in shapes if operation == "all-gather"]
    assert [shape for shape in gathered if flattened.intersection(shape)] == []


def test_noise_is_uniform_independent_and_a_function_of_the_seed(results):
    draws = np.array(results["noise"]["draws"])
    assert np.array_equal(draws[:2], draws[4:])
    counts = np.histogram(draws[:4], 8, (0, 1))[0]
    assert counts == pytest.approx([draws[:4].size / 8] * 8, rel=0.06)
    others = [*draws[1:4], *(np.roll(draws[0], 1, axis) for axis in range(3))]
    correlations = [np.corrcoef(draws[0].ravel(), each.ravel())[0, 1] for each in others]
    assert np.abs(correlations).max() < 0.045  # Four standard errors.


def test_replayed_steps_drop_other_values_and_recompute_with_the_same(results):
    plain, recomputed = results["noise"]["norms"]
    assert recomputed == pytest.approx(plain, rel=1e-5)
    assert plain == pytest.approx(results["noise"]["cpu"], rel=1e-4)
    assert np.abs(np.diff(plain)).min() > 1e-4


def test_digits_and_pixel_shuffles_are_exact(results):
    assert results["lowerings"] == [True] * 6


def test_flash_attention_takes_any_number_of_rows_and_any_head_size(results):
    found, wanted = results["odd_shapes"]
    assert found == pytest.approx(wanted, abs=1e-4)
