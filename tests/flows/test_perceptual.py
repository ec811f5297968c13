"""A VAE with perceptual and adversarial losses, and guidance that is chosen on held-out data."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.autoencoders.perceptual import PerceptualTokenizer
from models.config import LossConfig, VaeConfig
from models.io.loading import create_autoencoder
from models.spec import AutoencoderSpec
from tasks.artifacts.stored_models import find_model
from tasks.stages.train_vae import objective
from tests.flows.support import BRIEF
from tests.interruptions import Lost, lose_at
from tests.support import hub_model


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    model = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
    model(torch.randn(8, 3, 32, 32))  # Its batch norms get statistics of their own.
    model.save_pretrained(folder := tmp_path_factory.mktemp("resnet"))
    return folder, model.eval()


@pytest.fixture
def judged(resnet):
    config = VaeConfig(((2, 8),), 2, norm=True, extra_decoder_layers=1)
    vae = create_autoencoder(AutoencoderSpec(config, {"size": 32, "channels": 3}))
    weights = load_file(resnet[0] / "model.safetensors")
    model = PerceptualTokenizer(vae, LossConfig(1, 1), weights.__getitem__).to_empty(device="cpu")
    for name, each in model.named_parameters():
        each.data.copy_(model.initial_value(name, each.shape, torch.Generator().manual_seed(0)))
    return model


def test_the_features_are_those_of_transformers(judged, resnet):
    pixels = torch.rand(2, 3, 32, 32)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    wanted = resnet[1]((pixels - mean) / std, output_hidden_states=True).hidden_states[1:4]
    torch.testing.assert_close(judged.network(2 * pixels - 1), list(wanted), atol=1e-4, rtol=1e-4)


def test_each_side_learns_from_its_own_loss_however_the_batch_is_split(judged):
    pixels = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)

    def gradients(ratio, size=4):
        judged.zero_grad()
        for part in pixels.split(size):
            judged(part, torch.tensor(1.0), torch.tensor(ratio))["loss"].sum().backward()
        sides = judged.tokenizer, judged.discriminators
        return [torch.cat([each.grad.flatten() for each in side.parameters()]) for side in sides]

    (calm, first), (pushed, second) = gradients(0.0), gradients(1.0)
    torch.testing.assert_close(first, second)
    assert 0.05 < (pushed - calm).norm() / calm.norm() < 5
    for whole, split in zip((pushed, second), gradients(1.0, size=1), strict=True):
        assert (whole - split).norm() < 1e-3 * whole.norm()


@pytest.mark.parametrize("kind", ["vae", "kl"])
def test_it_resumes_to_the_same_bits_and_stores_the_vae_alone(
    in_process, images, resnet, monkeypatch, tmp_path, kind
):
    loss = {"perceptual_weight": 1, "adversarial_weight": 1, "network": str(resnet[0])}
    changes = [*BRIEF, f"vae.loss={json.dumps(loss)}", "vae.model.norm=true"]
    changes += [f"vae.model.type={kind}", "dalle.model.type=flow"]
    changes += ["vae.train={steps: 6, batch_size: 2, checkpoint_every: 2, ema_decay: 0.9}"]

    def train(storage):
        own = [*changes, f"storage={tmp_path / storage}"]
        result = in_process.run("smoke", images, "sharp", own, "train_vae")
        return Manifest.load(result["stages"]["train_vae"]["uri"])

    unbroken = train("unbroken")
    asked = lose_at(monkeypatch, objective.VaeObjective, 5)
    with pytest.raises(Lost):
        train("broken")
    name = "vae-00000.safetensors"
    assert train("broken").files[name].sha256 == unbroken.files[name].sha256
    # The first batches are read once more to measure continuous latents.
    assert asked.count(0) == 1 + (kind == "kl") and "discriminator_loss" in unbroken.metrics
    stored = load_file(unbroken.files[name].url)
    statistics = [stored.pop(f"quantizer.normalisation.{each}", None) for each in ("mean", "std")]
    assert all((each is not None) == (kind == "kl") for each in statistics)
    assert sum(each.numel() for each in stored.values()) == unbroken.metrics["parameters"] < 10**5


def test_another_network_is_refused_before_any_work(in_process, images, tmp_path):
    (tmp_path / "config.json").write_text('{"layer_type": "bottleneck"}')
    changes = [f"vae.loss={{perceptual_weight: 1, network: {tmp_path}}}"]
    with pytest.raises(UserError, match="should be a ResNet-18"):
        in_process.run("smoke", images, overrides=changes)


@pytest.mark.slow
def test_the_guidance_with_the_lowest_distance_is_registered(in_process, images):
    features = {"features": str(hub_model("facebook/dinov2-small")), "feature_size": 28}
    changes = [*BRIEF, f"evaluate={json.dumps(features | {'guidances': [1, 40]})}"]
    result = in_process.run("smoke", images, "tried", changes)
    scores = [job for job in in_process.jobs if job.kind == "scores"]
    distances = [Manifest.load(job.output).metrics["kernel_distance"] for job in scores]
    metrics = result["stages"]["evaluate"]["metrics"]
    assert len(set(distances)) == 2 and metrics["kernel_distance"] == min(distances)
    assert find_model(result["model"]).sampling["guidance"] == (1, 40)[distances[1] < distances[0]]
    assert 0 <= metrics["precision"] <= 1 and 0 <= metrics["recall"] <= 1
