"""`plan` for the published models, beside a step that is traced at full size without any values."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from benchmarks.peak_memory import PeakMemory
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.accelerators import GIB
from infra.devices.backends import Backend
from infra.devices.compute import ComputeConfig
from models.autoencoders import continuous
from models.examples import STATES, Example, Text
from models.generators import family_named
from models.interfaces import count_parameters
from models.io.loading import trainable_generator
from models.io.quantizing import ROOM_TO_DRAW, quantize, quantize_to_fit
from models.io.weights import named_tensors
from models.layers import quantized
from tasks.jobs.host.work import Work
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import Cost
from tasks.training.state import TrainState
from tasks.training.step import TrainStep
from tests.support import tessera_json_here

PUBLISHED_WEIGHTS = {
    "klein": 3_875_544_576,
    "sdxl": 2_567_463_684,
    "z_image": 6_154_908_736,
    "qwen_image": 20_430_401_088,
}


def plan_for(family, *changes, gibibytes=24):
    base = family_named(family).base_to_train_on
    changes = [f"dalle.init=hf:{base}", "compute.accelerator=h100", *changes]
    plan = Plan.of(load_config("lora", overrides=changes))
    return replace(plan, device=replace(plan.device, memory_bytes=gibibytes * GIB))


class FakeBackend(Backend):
    """Gives a model fake tensors on the CPU, whose attention keeps as little as a GPU's does."""

    def prepare(self, model, recompute):
        self._wrap(model.blocks(), recompute)
        for name, meta in named_tensors(model).items():
            owner, _, own = name.rpartition(".")
            fake = torch.empty(meta.shape, dtype=meta.dtype)
            if isinstance(meta, nn.Parameter):
                fake = nn.Parameter(fake, meta.requires_grad)
            setattr(model.get_submodule(owner), own, fake)


@pytest.fixture
def norms_in_float32(monkeypatch):
    """Autocast computes these in float32 on a GPU, and not on the CPU."""

    def widened(norm):
        return lambda *given: norm(*tree_map_only(torch.Tensor, torch.Tensor.float, given))

    for name in ("layer_norm", "group_norm"):
        monkeypatch.setattr(F, name, widened(getattr(F, name)))


def traced_peak(plan):
    """The most bytes that are alive during a step as it was planned, in the largest bucket."""
    fit = plan.models["dalle"]
    spec = replace(plan.spec, base=plan.spec.base | {"scheduler": {"_class_name": "DDPMScheduler"}})
    length, width = spec.text_encoder["shape"]
    text = Text((), {STATES: np.zeros((length, width), np.float32)})
    latents = spec.latents.zeros(*max(spec.grids, key=np.prod))
    examples = [Example("text_to_image", text, latents)] * fit.microbatch_size
    config = replace(
        plan.run.dalle.train,
        batch_size=fit.microbatch_size,
        activation_checkpointing=fit.activation_checkpointing,
    )
    backend = FakeBackend(torch.device("cpu"), "bf16")
    model = trainable_generator(spec)
    inputs = model.inputs(examples, None)
    if fit.frozen_weights != "full":
        quantize(model, fit.frozen_weights)
    model.cast_frozen_weights(backend.dtype)
    model.cast_frozen_weights = lambda dtype: None
    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as memory:
        state = TrainState.allocate(model, config, backend)
        batch = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), inputs)
        TrainStep(state, config, backend, seed=0)([batch], 1e-4)
    return memory.peak


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "gibibytes", "choice"),
    [
        ("klein", 512, 12, ("full", True)),
        ("klein", 1024, 80, ("full", False)),
        ("sdxl", 1024, 24, ("full", False)),
        ("z_image", 1024, 12, ("fp8", True)),
        ("z_image", 1024, 80, ("full", False)),
        ("qwen_image", 1024, 24, ("nf4", True)),
        ("qwen_image", 512, 80, ("full", False)),
    ],
)
def test_the_plan_is_just_above_a_traced_step(family, size, gibibytes, choice, norms_in_float32):
    plan = plan_for(family, f"data.image_size={size}", gibibytes=gibibytes)
    fit = plan.models["dalle"]
    assert (
        count_parameters([trainable_generator(replace(plan.spec, lora=None))])
        == PUBLISHED_WEIGHTS[family]
    )
    peak = traced_peak(plan)
    assert plan.fits
    assert (fit.frozen_weights, fit.activation_checkpointing) == choice
    assert peak <= fit.total <= 1.15 * peak


@pytest.mark.slow
def test_qwen_image_is_sharded_across_gpus_without_loss():
    plan = plan_for("qwen_image", "compute.mesh.fsdp=4", "dalle.train.batch_size=4")
    assert plan.fits and plan.models["dalle"].frozen_weights == "full"


@pytest.mark.slow
def test_plan_needs_no_network_and_gives_the_size_of_the_cache():
    options = ["compute.accelerator=l4", "plan.images=1000", "data.image_size=512"]
    found = tessera_json_here("plan", "lora", *(f"--set={each}" for each in options))
    assert found["fits"]
    # A caption has 512 states of 7,680 values, and an image 32 by 32 cells of 128.
    assert found["cache_bytes"] == 1000 * 2 * (512 * 7680 + 32 * 32 * 128)


@pytest.mark.slow
def test_a_model_is_drawn_with_in_the_most_bits_that_fit():
    def chosen(gibibytes):
        model = plan_for("klein").generator().requires_grad_(False)
        model.cast_frozen_weights(torch.bfloat16)
        return quantize_to_fit(model, gibibytes * GIB)

    assert [chosen(each) for each in (12, 8, 6)] == [None, "fp8", "nf4"]


@pytest.mark.slow
def test_the_autoencoder_has_room_beside_the_denoiser_whatever_the_batch():
    spec = plan_for("klein").spec.autoencoder
    with FakeTensorMode(), PeakMemory() as memory, torch.no_grad():
        vae = continuous.create(spec)
        vae.decode(vae.encode(torch.empty(4, *spec.image_shape, dtype=torch.uint8)))
    assert 0.85 * ROOM_TO_DRAW < memory.peak < ROOM_TO_DRAW


@pytest.mark.slow
def test_a_model_is_measured_in_as_many_bits_as_it_is_trained_in():
    backend = Backend.on("cpu", "bf16")
    backend.accelerator = replace(backend.accelerator, memory_bytes=16 * GIB)
    work = SimpleNamespace(backend=backend, job=SimpleNamespace(kind="measurement"))
    work.job.compute = ComputeConfig()
    assert (
        Work.fit(work, TrainConfig(), Cost(plan_for("klein").generator())).frozen_weights == "full"
    )


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("nf4", 0.11)])
def test_a_quantized_layer_is_the_plain_one_with_rounded_weights(format, error):
    plain = nn.Linear(128, 24)
    with torch.device("meta"):
        layer = quantized.QuantizedLinear(plain, format)
    codes, scales = quantized.quantize(plain.weight.detach(), format)
    layer.load_state_dict(
        {f"{format}_codes": codes, f"{format}_scales": scales}, False, assign=True
    )
    assert codes.nbytes + scales.nbytes == quantized.num_bytes(128 * 24, format)
    rounded = quantized.dequantize(codes, scales, torch.float32)
    assert (rounded - plain.weight).norm() < error * plain.weight.norm()

    plain.weight.data = rounded
    x = torch.randn(2, 3, 128, requires_grad=True)
    torch.testing.assert_close(layer(x), plain(x))
    ours, theirs = (torch.autograd.grad(each(x).square().sum(), x) for each in (layer, plain))
    torch.testing.assert_close(ours, theirs)
