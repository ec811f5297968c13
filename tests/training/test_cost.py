"""The estimates, against what torch itself counts."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from infra.devices.accelerators import GIB, Accelerator
from infra.devices.backends import Backend
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import Mesh, MeshConfig
from models.autoencoders.vae.model import Vae
from models.examples import Example, Text
from models.io.loading import create_generator
from tasks.jobs.host.work import Work
from tasks.training import loop
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import Cost
from tests.models.tiny import autoencoder, plain_attention, randomised, spec
from tests.training.toy import train


@pytest.fixture(params=["vae", "transformer"])
def case(request):
    """A model's cost, and two samples for it."""
    if request.param == "vae":
        model = randomised(Vae(autoencoder((8, 8), stages=((2, 32), (3, 64)), levels=(8, 5, 5, 5))))
        return Cost(model), (torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.tensor(1.0))
    described = replace(
        spec(autoencoder((8, 8), num_codes=256), width=128, num_layers=6), text_size=240
    )
    model = randomised(described.family.create(described))
    example = Example("text_to_image", Text([1] * 10), np.zeros((8, 8), int), 1.0)
    return Cost(model, 10), model.inputs([example] * 2, None)


def test_arithmetic(case):
    cost, inputs = case
    with FlopCounterMode(display=False) as counter, plain_attention():
        cost.model(*inputs)["loss"].sum().backward()
    assert cost.model.estimate(cost.text_length).flops == pytest.approx(
        counter.get_total_flops() / 2, rel=0.01
    )


@pytest.mark.parametrize("half", [False, True])
def test_activations_cover_what_is_kept_for_the_backward_pass(case, half):
    cost, inputs = case
    kept = {}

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


def fitted(config, gibibytes, mesh=(1, 1, 1), compute=None):
    """The mesh and the microbatch for a model of 0.2 billion parameters, which take 3.4 GiB."""
    described = spec(autoencoder((16, 16), num_codes=4096), width=1024, num_layers=16, num_heads=8)
    model = create_generator(replace(described, text_size=8192))
    backend = Backend(torch.device("cpu"), "bf16", Mesh(*mesh))
    backend.accelerator = Accelerator("gpu", gibibytes * GIB, 0)
    work = Work(
        SimpleNamespace(kind="dalle", compute=ComputeConfig(**compute or {})), backend, None, None
    )
    config = replace(config, precision="bf16")
    return work.fit(config, Cost(model, 64)).microbatch_size, backend.mesh.shape


@pytest.mark.parametrize(("gibibytes", "size"), [(80, None), (16, 32), (8, 8), (1, 1)])
def test_the_microbatch_is_the_largest_that_fits_unless_one_is_set(gibibytes, size):
    assert fitted(TrainConfig(batch_size=64), gibibytes)[0] == size
    assert fitted(TrainConfig(batch_size=64, microbatch_size=7), gibibytes)[0] == 7


@pytest.mark.parametrize(
    ("gibibytes", "compute", "mesh"),
    [
        (16, {}, (8, 1, 1)),
        (6, {}, (1, 8, 1)),
        (16, {"mesh": MeshConfig(fsdp=8)}, (1, 8, 1)),
        (16, {"device": "xla"}, (1, 8, 1)),
    ],
)
def test_gpus_do_not_shard_a_model_that_fits_unless_asked_to(gibibytes, compute, mesh):
    assert fitted(TrainConfig(), gibibytes, (1, 8, 1), compute)[1] == mesh


def test_the_lower_bound_of_the_parameters_is_near(case):
    model = case[0].model
    if isinstance(model, Vae):
        bound = model.spec.kind.min_parameters(model.config)
    else:
        bound = model.spec.family.min_parameters(model.spec)
    assert 0.9 * case[0].num_parameters < bound <= case[0].num_parameters


def test_speed_is_logged_by_the_clock_and_mfu_where_the_peak_is_known(tmp_path, monkeypatch):
    assert "mfu" not in train(tmp_path / "a", steps=1).record.curves[0]
    backend = Backend.on("cpu")
    clock = [0.0]
    backend.accelerator = Accelerator("known", 0, 1e8)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def half_a_second_passes():
        clock[0] += 0.5

    state = train(tmp_path / "b", backend=backend, should_stop=half_a_second_passes, log_every=5)
    speeds = [
        [p["samples_per_second"], p["tokens_per_second"], p["mfu"]] for p in state.record.curves
    ]
    assert speeds == [[16, 192, 0.16]] * 2  # Steps of 8 samples, of 12 tokens and 1 MFLOP each.
