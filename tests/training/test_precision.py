from dataclasses import replace

import pytest

from infra import storage
from infra.devices.backends import base
from models.io.loading import create_generator
from tasks.training.sizing.precision import best_on_this_cpu, keep_choice
from tests.models.tiny import autoencoder, spec


@pytest.mark.parametrize(
    ("has_bfloat16", "width", "wanted", "best"),
    [
        (True, 512, "auto", "bf16"),
        (True, 96, "auto", "bf16"),
        (True, 64, "auto", "fp32"),
        (True, 64, "fast", "bf16"),
        (False, 512, "auto", "fp32"),
        (False, 512, "fast", "fp32"),
    ],
)
def test_bfloat16_is_for_wide_models_on_cpus_that_have_it(
    monkeypatch, has_bfloat16, width, wanted, best
):
    monkeypatch.setattr(base, "cpu_has_bfloat16", lambda: has_bfloat16)
    described = spec(autoencoder((4, 4), num_codes=512), width=width, num_layers=1, num_heads=4)
    model = create_generator(replace(described, text_size=50_000))
    assert best_on_this_cpu(model, wanted) == best


def test_a_resumed_job_keeps_its_choice(tmp_path):
    assert keep_choice(str(tmp_path), "bf16", "auto") == "bf16"
    assert keep_choice(str(tmp_path), "fp32", "auto") == "bf16"


def test_a_checkpoint_without_a_stored_choice_goes_on_in_float32(tmp_path):
    storage.write_bytes(f"{tmp_path}/checkpoints/step-000000001/manifest.json", b"")
    assert keep_choice(str(tmp_path), "bf16", "auto") == "fp32"
