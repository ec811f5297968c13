"""Autoencoders with continuous latents give on several devices what they give on one."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from infra.devices.backends import Backend, create_backend
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import MeshConfig
from models.autoencoders.vae.quantizers.gaussian import hashed_keys
from models.config import VaeConfig
from models.io.loading import ModelFiles, create_autoencoder
from models.spec import AutoencoderSpec
from tasks.artifacts.bundles import locator
from tasks.artifacts.stored_models import find_model
from tasks.stages.train_vae.normalisation import normalise_latents
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, initialise, load
from tasks.training.step import TrainStep
from tests.devices.support import hosts, needs_xla
from tests.published.test_continuous import LEVELS, random_model

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(256, size=(4, 8, 16, 3), dtype="u1"))


class Images:
    num_samples = len(PIXELS)

    def batch(self, step, rows, progress):
        return PIXELS[list(rows)], torch.tensor(1.0), hashed_keys((step, row) for row in rows)

    def weight(self, step):
        return 1.0


@torch.no_grad()
def encoded(model, backend):
    latents = model.encode(backend.put(PIXELS[list(backend.own_rows(range(4)))]))
    backend.end_step()
    return backend.collect(latents).flatten().tolist()


def results(folder, backend):
    """Train and normalise a `kl` model, and encode with it and with the published one."""
    settings = VaeConfig(((2, 8),), type="kl", kl_weight=0.1)
    model = create_autoencoder(AutoencoderSpec(settings, {"size": 8, "channels": 3}))
    config = TrainConfig(batch_size=4)
    step = TrainStep(TrainState.allocate(model, config, backend), config, backend, seed=0)
    initialise(model, 0, backend)
    batches = (Images().batch(number, backend.own_rows(range(4)), 0) for number in range(2))
    losses = [step([backend.put(batch)], 1e-3)["loss"].cpu().item() for batch in batches]
    assert normalise_latents(model.eval(), Images(), config, backend)
    found = {"losses": losses, "trained": encoded(model, backend)}

    stored = ModelFiles(locator(find_model(f"hf:{folder}/vae").files))
    published = create_autoencoder(stored.autoencoder_spec)
    load(published, stored.autoencoder_weights(), backend)
    return found | {"published": encoded(published, backend)}


@pytest.mark.slow
@pytest.mark.parametrize(("device", "count"), [("cpu", 2), pytest.param("xla", 1, marks=needs_xla)])
def test_two_devices_follow_one(tmp_path, device, count):
    theirs = random_model("AutoencoderKLFlux2", latent_channels=2, **LEVELS)
    theirs.bn.running_mean.normal_()
    theirs.save_pretrained(tmp_path / "vae")
    wanted = results(tmp_path, Backend.on("cpu"))
    with hosts(count, __name__, device, tmp_path, PJRT_DEVICE="CPU", CPU_NUM_DEVICES="2") as ranks:
        assert [process.wait() for process in ranks] == [0] * count
    for rank in range(count):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["losses"] == pytest.approx(wanted["losses"], rel=1e-5)
        assert found["trained"] == pytest.approx(wanted["trained"], abs=1e-3)
        assert found["published"] == pytest.approx(wanted["published"], abs=1e-3)


if __name__ == "__main__":
    compute = ComputeConfig(device=sys.argv[1], mesh=MeshConfig(1, 2, 1))
    own = results(sys.argv[2], create_backend(compute, "fp32", False))
    Path(sys.argv[2], f"{os.environ['RANK']}.json").write_text(json.dumps(own))
