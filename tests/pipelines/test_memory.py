"""`plan` for every family, beside their work as it is traced at full size, without values."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.gpu_check.memory import MODELS, measure
from benchmarks.gpu_check.workload import activities
from benchmarks.peak_memory import PeakMemory
from benchmarks.published.pipelines import random_pipeline, spec_of
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices import accelerators
from infra.devices.accelerators import GIB
from infra.devices.backends import Backend
from infra.devices.compute import ComputeConfig
from infra.errors import UserError
from models.autoencoders import continuous
from models.examples import STATES, Example, Text
from models.generators import family_named
from models.interfaces import count_parameters
from models.io.loading import create_autoencoder, trainable_generator
from models.io.quantizing import ROOM_TO_DRAW, quantize_to_fit, room_to_draw
from models.layers import quantized
from tasks.jobs.host.work import Work
from tasks.training.config import TrainConfig
from tasks.training.sizing.cost import USABLE, Cost
from tests.devices.fake_gpu import DEVICE, FakeBackend, fake_gpu
from tests.support import tessera_json_here

PUBLISHED_WEIGHTS = {
    "klein": 3_875_544_576,
    "sdxl": 2_567_463_684,
    "z_image": 6_154_908_736,
    "qwen_image": 20_430_401_088,
}

# Autoencoders compute in float32, and generators in the precision of training.
PRECISIONS = {
    "encode": {torch.float32},
    "step": {torch.bfloat16},
    "preview": {torch.bfloat16, torch.float32},
}


def plan_for(family, *changes, gibibytes=24):
    base = family_named(family).base_to_train_on
    changes = [f"dalle.init=hf:{base}", "compute.accelerator=h100", *changes]
    plan = Plan.of(load_config("lora", overrides=changes))
    return replace(plan, device=replace(plan.device, memory_bytes=gibibytes * GIB))


def assert_just_above_the_traces(plan, last="preview"):
    """Trace what was planned, on a device that refuses a tensor of the host or of another type."""
    fit = plan.models["dalle"]
    config = replace(
        plan.run.dalle.train,
        frozen_weights=fit.frozen_weights,
        activation_checkpointing=fit.activation_checkpointing,
        recomputed_share=fit.recomputed_share,
    )
    work = activities(plan.spec, config, plan.text_length, fit.batch_sizes, FakeBackend("bf16"))
    with fake_gpu() as gpu:
        for name in work:
            peak = gpu.take_peak()
            assert peak <= fit.peaks[name] <= 1.15 * peak, name
            assert set(gpu.products) == PRECISIONS[name], name
            gpu.products.clear()
            if name == last:
                break
    assert plan.fits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "gibibytes", "choice", "last"),
    [
        ("klein", 512, 12, ("full", 0.7), "preview"),
        ("klein", 1024, 80, ("full", 0), "step"),
        ("sdxl", 1024, 24, ("full", 0), "preview"),
        ("z_image", 1024, 12, ("fp8", 1), "preview"),
        ("z_image", 1024, 80, ("full", 0), "step"),
        ("qwen_image", 1024, 24, ("nf4", 0.9), "preview"),
        ("qwen_image", 512, 80, ("full", 0), "step"),
    ],
)
def test_the_plan_is_just_above_a_traced_pipeline(family, size, gibibytes, choice, last):
    plan = plan_for(family, f"data.image_size={size}", gibibytes=gibibytes)
    fit = plan.models["dalle"]
    assert (
        count_parameters([trainable_generator(replace(plan.spec, lora=None))])
        == PUBLISHED_WEIGHTS[family]
    )
    assert (fit.frozen_weights, fit.recomputed_share) == choice
    assert_just_above_the_traces(plan, last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes", "num_drawn"),
    [
        ("base", [], 20),
        ("latent", [], 16),
        ("finetune", [], 16),
        ("finetune", ["dalle.init=hf:deepseek-community/Janus-Pro-7B"], 10),
    ],
    ids=["transformer", "flow", "janus_1b", "janus_7b"],
)
def test_the_plan_is_just_above_the_traces_of_the_other_families(recipe, changes, num_drawn):
    plan = Plan.of(load_config(recipe, overrides=[*changes, "compute.accelerator=rtx-4090"]))
    assert plan.models["dalle"].batch_sizes["preview"] == num_drawn
    assert_just_above_the_traces(plan)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["klein", "janus-7b"])
def test_the_check_of_a_gpu_measures_a_published_model(name):
    backend = FakeBackend("bf16")
    backend.accelerator = accelerators.named("h100")
    describe, _ = MODELS[name]
    with fake_gpu() as gpu:
        found = measure(describe(), backend, gpu.take_peak)
    assert found["passed"]
    assert found["measured_gib"] == pytest.approx(found["planned_gib"], rel=0.15)


def test_the_fake_gpu_refuses_a_tensor_of_the_host_or_of_another_precision():
    with fake_gpu():
        x = torch.ones(2, 2).to(DEVICE)
        with pytest.raises(RuntimeError, match="two different devices"):
            x + torch.arange(2)
        with pytest.raises((AssertionError, RuntimeError), match=r"(?i)bfloat16"):
            x @ x.bfloat16()


@pytest.mark.slow
def test_a_preview_that_would_not_fit_takes_bits_from_the_weights():
    fit = plan_for("klein", "dalle.train.batch_size=1", gibibytes=12).models["dalle"]
    assert (fit.fits, fit.frozen_weights) == (True, "fp8")
    whole = plan_for(
        "klein", "dalle.train.batch_size=1", "dalle.train.frozen_weights=full", gibibytes=12
    )
    peaks = whole.models["dalle"].peaks
    assert peaks["step"] < USABLE * 12 * GIB < peaks["preview"]
    assert not whole.fits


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
    assert room_to_draw(vae) == ROOM_TO_DRAW
    # The traces above hold this one's estimate to its peak.
    assert room_to_draw(create_autoencoder(plan_for("qwen_image").spec.autoencoder)) > 7 * GIB


@pytest.mark.slow
def test_a_model_is_measured_in_as_many_bits_as_it_is_trained_in():
    backend = Backend.on("cpu", "bf16")
    backend.accelerator = replace(backend.accelerator, memory_bytes=16 * GIB)
    work = SimpleNamespace(backend=backend, job=SimpleNamespace(kind="measurement"))
    work.job.compute = ComputeConfig()
    assert (
        Work.fit(work, TrainConfig(), Cost(plan_for("klein").generator())).frozen_weights == "full"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_safe"), [("klein", True), ("z_image", False)])
def test_a_gpu_without_bf16_takes_fp16_only_where_that_is_safe(family, is_safe):
    plan = plan_for(family, "compute.accelerator=v100", gibibytes=80)
    fit = plan.models["dalle"]
    assert fit.bytes["weights"] / fit.parameters == pytest.approx(2 if is_safe else 4, rel=0.02)
    job = SimpleNamespace(kind="dalle", compute=ComputeConfig())
    work = SimpleNamespace(backend=Backend(torch.device("meta"), "fp16"), job=job)
    Work.fit(work, TrainConfig(frozen_weights="full"), Cost(plan.generator()))
    assert work.backend.dtype == (torch.float16 if is_safe else torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["z_image", "qwen_image"])
def test_fp16_is_refused_by_name_where_it_overflows(family):
    with pytest.raises(UserError, match=f"{family_named(family).noun} overflows in fp16"):
        plan_for(family, "dalle.train.precision=fp16").as_json()


def test_sdxl_builds_its_training_scheduler_once():
    model = trainable_generator(spec_of("sdxl", random_pipeline("sdxl"), (32, 32)))
    text = Text((), {STATES: np.zeros((8, 32), np.float32)})
    examples = [Example("text_to_image", text, model.spec.latents.zeros(*model.spec.grid))]
    with mock.patch.object(DDPMScheduler, "from_config", wraps=DDPMScheduler.from_config) as build:
        for _ in range(3):
            model.inputs(examples, None)
    assert build.call_count == 1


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
