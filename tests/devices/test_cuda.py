"""A GPU against the CPU. `make gpu-check` runs these, so they import nothing that it lacks.

With TESSERA_REHEARSE set, the CPU stands in for the GPU.
"""

import os

import pytest
import torch

from infra.devices.backends import Backend, create_backend
from infra.devices.compute import ComputeConfig
from models.config import SamplingConfig
from models.generators.transformer.sampling import TransformerSampler
from models.interfaces import Runtime
from models.layers.decoding import cuda_graph
from tasks.training.loop import StoppedError
from tasks.training.sampling import sampler_on
from tasks.training.sizing.halving import BatchLimit
from tests.devices import scenes
from tests.devices.support import (
    assert_a_pipeline_follows_one_device,
    assert_others_follow_one_device,
    play,
)
from tests.models.tiny import examples, transformer
from tests.training.toy import after, losses, train

DEVICE = "cpu" if os.environ.get("TESSERA_REHEARSE") else "cuda"
NUM_GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not NUM_GPUS, reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def whole_floats(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("options", [{}, {"optimizer": "muon"}, {"vae": True}], ids=str)
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-3), ("auto", 0.03), ("fp16", 0.03)])
def test_training_follows_the_cpu(tmp_path, precision, error, options):
    state = train(tmp_path / "gpu", backend=Backend.on(DEVICE, precision), **options)
    assert state.loss_scale.device.type == DEVICE
    assert losses(state) == pytest.approx(losses(train(tmp_path / "cpu", **options)), abs=error)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("auto", 0.01)])
def test_a_resumed_run_follows_an_unbroken_one(tmp_path, precision, error):
    """A GPU adds in no fixed order, so the two need not have the same bits."""
    options = {"backend": Backend.on(DEVICE, precision), "dropout": 0.1, "ema_decay": 0.9}
    unbroken = train(tmp_path / "unbroken", **options)
    with pytest.raises(StoppedError):
        train(tmp_path, should_stop=after(4), **options)
    resumed = train(tmp_path, poisoned=range(4), **options)  # Starting anew would skip those.
    assert losses(resumed) == pytest.approx(losses(unbroken), abs=error)
    held_out = [each.record.curves[-1]["held_out_loss"] for each in (resumed, unbroken)]
    assert held_out[0] == pytest.approx(held_out[1], abs=error)


def test_every_task_follows_the_cpu():
    assert_others_follow_one_device([scenes.others(None, Backend.on(DEVICE, "fp32"))])


@pytest.mark.parametrize("family", ["klein", "sdxl", "z_image", "qwen_image"])
@pytest.mark.parametrize(
    ("precision", "held_in"), [("fp32", "full"), ("auto", "fp8"), ("auto", "nf4")]
)
def test_lora_on_a_pipeline_follows_the_cpu(family, precision, held_in):
    for package in ("diffusers", "peft", *["bitsandbytes"] * (held_in == "nf4")):
        pytest.importorskip(package, reason="needs the finetune extra")
    found = scenes.pipeline(None, Backend.on(DEVICE, precision), family, held_in)
    error = 1e-3 if precision == "fp32" else 0.03
    assert_a_pipeline_follows_one_device([found], family, held_in, error)


@pytest.mark.skipif(not NUM_GPUS, reason="needs a CUDA GPU")
@pytest.mark.parametrize("family", ["klein", "sdxl", "z_image", "qwen_image"])
def test_a_compiled_pipeline_in_16_bits_follows_the_cpu(family):
    pytest.importorskip("peft", reason="needs the finetune extra")
    pytest.importorskip("diffusers", reason="needs the finetune extra")
    found = scenes.pipeline(None, create_backend(ComputeConfig(device="cuda"), "auto"), family)
    assert_a_pipeline_follows_one_device([found], family, error=0.03)


def test_a_compiled_model_learns_as_a_plain_one_does(tmp_path):
    found = []
    for compiles in (False, "auto" if DEVICE == "cuda" else True):
        backend = create_backend(ComputeConfig(device=DEVICE, compile=compiles), "fp32")
        backend.fixed_shapes = DEVICE == "cpu"  # There, one compilation is costly enough.
        found.append(losses(train(tmp_path / str(compiles), backend=backend, steps=4)))
    assert found[1] == pytest.approx(found[0], abs=1e-4)
    assert backend.compiles
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@pytest.mark.skipif(not NUM_GPUS, reason="needs a CUDA GPU")
def test_a_cuda_graph_draws_what_plain_decoding_does():
    model = transformer().cuda()
    asked = (examples([6, 0, 3]), [(7, n) for n in range(3)])
    plain = model.sampler(Runtime()).images(*asked, SamplingConfig(top_k=9, top_p=0.8))
    graphed = TransformerSampler(model, Runtime(), cuda_graph).images(
        *asked, SamplingConfig(top_k=9, top_p=0.8)
    )
    assert torch.equal(plain, graphed)


@pytest.mark.skipif(not NUM_GPUS, reason="needs a CUDA GPU")
def test_a_preview_replays_a_cuda_graph_beside_training(tmp_path):
    backend = Backend.on("cuda")
    asked = (examples([6, 0, 3]), [(7, n) for n in range(3)], SamplingConfig())
    model = train(tmp_path, backend=backend, activation_checkpointing=True).model
    sampler = sampler_on(backend, model, 6)
    for _ in range(2):
        with backend.autocast():  # The plain one has the same fixed shapes, and so rounds alike.
            plain = TransformerSampler(model, Runtime(), lambda step: step() or step).images(*asked)
            assert torch.equal(sampler.images(*asked), plain)
        model.image_head.weight.data.neg_()


@pytest.mark.skipif(not NUM_GPUS, reason="needs a CUDA GPU")
def test_a_batch_that_the_gpu_has_no_room_for_is_halved():
    limit = BatchLimit("testing", transformer(), Backend.on("cuda"))
    free_bytes, _ = torch.cuda.mem_get_info()

    def fill(size):
        return len(torch.empty(size, free_bytes // 3, dtype=torch.uint8, device="cuda"))

    assert limit.run(fill, 8) == 2
    torch.cuda.empty_cache()


@pytest.mark.skipif(NUM_GPUS < 2, reason="needs two CUDA GPUs")
def test_two_gpus_follow_the_cpu(tmp_path):
    options = {"optimizer": "muon", "microbatch_size": 2}
    script = {str(mesh): ("train", mesh, options) for mesh in [(2, 1, 1), (1, 2, 1), (1, 1, 2)]}
    wanted = losses(train(tmp_path / "cpu", **options))
    for first, _ in play("cuda", 2, tmp_path, script).values():
        assert first["losses"] == pytest.approx(wanted, abs=0.03)
