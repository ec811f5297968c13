"""A device that has room for only so many samples at once."""

import shutil

import numpy as np
import pytest
import torch

from infra.devices.backends import Backend
from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.autoencoders.vae.model import Vae
from models.config import SamplingConfig
from models.generators.transformer.model import Transformer
from models.generators.transformer.sampling import TransformerSampler
from models.interfaces import Runtime, Start
from tasks.jobs.host.failures import exit_status_for
from tasks.training.optimizers import OPTIMIZERS
from tasks.training.sampling import sampler_on
from tasks.training.sizing.halving import SmallerBatchError
from tests.models.tiny import examples, transformer
from tests.training.toy import losses, train


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def give_room(monkeypatch, owner, name, room):
    """Have a method run out of memory on more rows than `room`. Return the sizes that it saw."""
    sizes = []
    real = getattr(owner, name)

    def method(self, batch, *others):
        sizes.append(len(batch.ids if hasattr(batch, "ids") else batch))
        return (run_out if sizes[-1] > room else real)(self, batch, *others)

    monkeypatch.setattr(owner, name, method)
    return sizes


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Among a test run's objects, it takes seconds.


@pytest.fixture
def backend(tmp_path):
    backend = Backend.on("cpu")
    backend.limits_folder = str(tmp_path / "limits")
    return backend


def test_training_goes_on_to_the_same_result_and_remembers(tmp_path, backend, monkeypatch, caplog):
    plain = train(tmp_path / "plain", dropout=0.1)
    sizes = give_room(monkeypatch, Transformer, "forward", 3)
    state = train(tmp_path / "first", backend=backend, dropout=0.1)
    assert sizes[:4] == [8, 4, 2, 2]
    assert losses(state) == pytest.approx(losses(plain), abs=1e-5)
    asked_for = train(tmp_path / "asked", dropout=0.1, microbatch_size=2)
    torch.testing.assert_close(state.weights(), asked_for.weights(), atol=0, rtol=0)
    held_out = [each.record.curves[-1]["held_out_loss"] for each in (state, plain)]
    assert held_out[0] == pytest.approx(held_out[1], abs=1e-5)
    assert caplog.text.count("while training, so a device takes 2 at a time") == 1

    sizes.clear()
    train(tmp_path / "second", backend=backend, dropout=0.1, steps=1)
    assert set(sizes) == {2}
    sizes.clear()
    train(tmp_path / "other", backend=backend, steps=1, activation_checkpointing=True)
    assert sizes[0] == 8


def test_the_gradients_of_a_step_that_ran_out_are_dropped(tmp_path, backend, monkeypatch):
    plain = train(tmp_path / "plain", steps=3)
    passes = []

    def backward(loss):
        loss.backward()
        passes.append(loss)
        if len(passes) == 4:  # The second microbatch of the second step.
            run_out()

    monkeypatch.setattr(backend, "backward", backward)
    state = train(tmp_path, backend=backend, steps=3, microbatch_size=4)
    assert len(passes) == 4 + 2 * 4
    norms = [[point["grad_norm"] for point in each.record.curves] for each in (state, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_one_sample_that_does_not_fit_gets_remedies(tmp_path, backend, monkeypatch):
    give_room(monkeypatch, Transformer, "forward", 0)
    with pytest.raises(UserError, match=r"even with one sample.*activation_checkpointing=true"):
        train(tmp_path, backend=backend)
    assert not list((tmp_path / "limits").iterdir())


def test_an_update_that_ran_out_is_not_repeated(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(OPTIMIZERS["adamw"], "step", run_out)
    with pytest.raises(UserError, match=r"while updating the weights.*adafactor"):
        train(tmp_path, backend=backend)


def test_one_of_several_hosts_has_the_group_start_again(tmp_path, backend, monkeypatch):
    sizes = give_room(monkeypatch, Transformer, "forward", 4)
    backend.hosts.count = 2
    with pytest.raises(SmallerBatchError, match="takes 4 at a time") as raised:
        train(tmp_path, backend=backend, steps=1)
    assert sizes == [8]  # Its peers are in the middle of this step, so it cannot try again alone.
    assert exit_status_for(raised.value, 1, 2).outcome == "lost"
    train(tmp_path, backend=backend, steps=1, eval_batch_size=4)
    assert set(sizes[1:]) == {4}


def test_drawing_gives_the_same_images_in_halves(backend, monkeypatch):
    model = transformer()
    given = torch.arange(45).view(5, 3, 3) % 7
    keys = [(7, index) for index in range(5)]
    asked = examples([6, 0, 3, 1, 2]), keys, SamplingConfig(), Start(given, given < 2)
    whole = model.sampler(Runtime()).images(*asked)
    sizes = give_room(monkeypatch, TransformerSampler, "images", 2)
    for _ in range(2):
        assert torch.equal(sampler_on(backend, model, 6).images(*asked), whole)
    assert sizes == [5, 3, 2, 2, 1, 2, 2, 1]


def test_a_run_encodes_and_previews_in_halves(in_process, tmp_path, monkeypatch):
    changes = ["data.max_samples=60", "data.eval_fraction=0.2", "vae.min_code_usage=0"]
    changes += ["vae.train.steps=2", "dalle.train.steps=1", f"storage={tmp_path}/root"]
    changes += ["evaluate.num_prompts=3", "dalle.text.max_tokens=12"]

    def run():
        stages = in_process.run("smoke", overrides=changes, until="train_dalle")["stages"]
        latents = Manifest.load(stages["encode"]["uri"]).files["train/00000.npy"]
        (preview,) = tmp_path.glob("root/jobs/dalle-*/pictures/*.png")
        return np.load(latents.url), preview.read_bytes()

    whole = run()
    shutil.rmtree(tmp_path / "root")
    encoded = give_room(monkeypatch, Vae, "encode", 5)
    drawn = give_room(monkeypatch, TransformerSampler, "images", 2)
    halved = run()
    assert min(max(encoded), max(drawn)) > 5
    assert np.array_equal(halved[0], whole[0])
    assert halved[1] == whole[1]
    assert len(list(tmp_path.glob("root/batch-limits/*"))) == 3  # The VAE's own preview has one.
