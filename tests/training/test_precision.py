import pytest
import torch
from models.sequences import Vocabulary

from infra import storage
from infra.devices.backends import base
from models.config import TransformerConfig
from models.generators.transformer.model import Transformer
from tasks.training.sizing.precision import best_on_this_cpu, keep_choice


@pytest.mark.parametrize(
    ("has_bfloat16", "width", "wanted", "best"),
    [
        (True, 512, "auto", "bf16"),
        (True, 96, "auto", "fp32"),
        (True, 96, "fast", "bf16"),
        (False, 512, "auto", "fp32"),
        (False, 512, "fast", "fp32"),
    ],
)
def test_bfloat16_is_for_wide_models_on_cpus_that_have_it(
    monkeypatch, has_bfloat16, width, wanted, best
):
    monkeypatch.setattr(base, "cpu_has_bfloat16", lambda: has_bfloat16)
    with torch.device("meta"):
        model = Transformer(TransformerConfig(width, 1, 4), Vocabulary(50_000, 512, 4))
    assert best_on_this_cpu(model, wanted) == best


def test_a_resumed_job_keeps_its_choice(tmp_path):
    assert keep_choice(str(tmp_path), "bf16", "auto") == "bf16"
    assert keep_choice(str(tmp_path), "fp32", "auto") == "bf16"


def test_a_checkpoint_of_the_first_release_goes_on_in_float32(tmp_path):
    storage.write_bytes(f"{tmp_path}/checkpoints/step-000000001/manifest.json", b"")
    assert keep_choice(str(tmp_path), "bf16", "auto") == "fp32"
