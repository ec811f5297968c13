"""The estimates, against what torch itself counts."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from infra.accelerators import Accelerator
from infra.backends import Backend
from infra.mesh import Mesh
from models.config import VaeConfig
from models.sequences import Example, Vocabulary, build_sequences
from models.vae import Vae
from tasks.jobs.work import Work
from tasks.training.config import TrainConfig
from tasks.training.cost import USABLE, Cost
from tests.models.tiny import randomised, transformer
from tests.training.toy import train


@pytest.fixture(params=["vae", "transformer"])
def case(request):
    """A model's cost, and two samples for it."""
    if request.param == "vae":
        model = randomised(Vae(VaeConfig(((2, 32), (3, 64))), 3))
        return Cost(model, 32), (torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.tensor(1.0))
    vocabulary = Vocabulary(text_size=240, image_size=256, grid=8)
    example = Example("text_to_image", [1] * 10, np.zeros(64, int), 1.0)
    model = transformer(vocabulary, width=128, num_layers=6)
    return Cost(model, 10), (build_sequences([example] * 2, vocabulary),)


def test_arithmetic(case):
    cost, inputs = case
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        cost.model(*inputs)["loss"].sum().backward()
    assert cost.flops == pytest.approx(counter.get_total_flops() / 2, rel=0.01)


@pytest.mark.parametrize("half", [False, True])
def test_activations_cover_what_is_kept_for_the_way_back(case, half):
    (cost, inputs), kept = case, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
        torch.autocast("cpu", enabled=half),
    ):
        cost.model(*inputs)
    memory = cost.memory(TrainConfig(), Mesh(), half)
    weights = {parameter.data_ptr() for parameter in cost.model.parameters()}
    measured = sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights)
    assert measured <= 2 * memory.per_sample + memory.working <= 1.7 * measured


def test_the_microbatch_is_the_largest_that_fits_unless_one_is_set(case):
    cost, backend, config = case[0], Backend.on("cpu"), TrainConfig(batch_size=12)
    work = Work(SimpleNamespace(kind="vae"), backend, None, None)
    assert work.fit(config, cost).microbatch_size is None
    backend.accelerator = Accelerator(
        "small", cost.memory(config, Mesh(), False).total(5) / USABLE, 0
    )
    assert work.fit(config, cost).microbatch_size == 4
    assert work.fit(dataclasses.replace(config, microbatch_size=7), cost).microbatch_size == 7


def test_speed_is_logged_and_mfu_where_the_peak_is_known(tmp_path):
    assert "mfu" not in train(tmp_path / "a", steps=1).record.curves[0]
    backend = Backend.on("cpu")
    backend.accelerator = Accelerator("known", 0, 1e12)
    (point,) = train(tmp_path / "b", steps=1, backend=backend).record.curves
    assert point["tokens_per_second"] == pytest.approx(12 * point["samples_per_second"])
    assert point["mfu"] == pytest.approx(1e-6 * point["samples_per_second"])
