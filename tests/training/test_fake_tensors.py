"""Every training and sampling step on a device that is not the host, without a GPU.

Fake tensors have shapes, strides and a device but no values. Mixing one with a tensor of the host
raises, as it would on a GPU, and so does reading a value in the middle of a step.
"""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from infra.devices.backends import Backend
from models.autoencoders.vae.model import Vae
from models.config import SamplingConfig
from models.examples import Text
from models.generators.flow.model import Flow
from models.generators.transformer.model import Transformer
from models.interfaces import Runtime, Start
from models.layers.lowering import pixel_shuffle, pixel_unshuffle
from models.tasks import TASKS
from tasks.training.config import TrainConfig
from tasks.training.state import TrainState, place
from tasks.training.step import TrainStep
from tests.models.tiny import CONDITIONED, autoencoder, examples, spec
from tests.training.toy import dropout_rates

DEVICE = torch.device("meta")
FSQ = autoencoder(levels=(5, 6))
MODELS = {
    "fsq": lambda: Vae(autoencoder(stages=((2, 8), (1, 8)), stack_factor=2, levels=(8, 5, 5, 5))),
    "gumbel": lambda: Vae(autoencoder(num_codes=8, kl_weight=0.1)),
    "transformer": lambda: transformer(sandwich_norm=True, z_loss=0.1, **dropout_rates(0.1)),
    "split_codes": lambda: transformer(split_codes=True),
}


def transformer(**settings):
    return Transformer(spec(FSQ, tasks=TASKS, num_layers=1, **settings))


class NoCopiesFromTheHost(TorchFunctionMode):
    """On a GPU, such a copy waits until all earlier work is done."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor, torch.Tensor.to):
            from_host = func is not torch.Tensor.to or args[0].is_cpu
            assert not (from_host and result.device == DEVICE), f"{func.__name__} blocks."
        return result


@pytest.fixture(autouse=True)
def fake():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield mode


class FakeBackend(Backend):
    def __init__(self, precision="fp32"):
        super().__init__(DEVICE, precision)

    def put(self, batch):
        return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), batch)

    def autocast(self):
        return contextlib.nullcontext()  # The meta device has none.


def every_task():
    condition = np.zeros((6, 6, 4), np.int8)
    found = [examples([n], task)[0] for n, task in enumerate(TASKS)]
    return [*found[:2], *(replace(each, condition=condition) for each in found[2:])]


def inputs_for(model):
    if isinstance(model, Vae):
        return torch.zeros(4, 16, 16, 3, dtype=torch.uint8), torch.tensor(1.0)
    return model.inputs(every_task(), None)


def placed(name):
    place(model := MODELS[name](), FakeBackend())
    return model.eval()


def fetch(tensor):
    assert tensor.device == DEVICE
    return np.zeros(tensor.shape, np.int64)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp32", {"optimizer": "adamw"}),
        ("bf16", {"optimizer": "muon", "microbatch_size": 4, "batch_size": 8}),
        ("fp16", {"optimizer": "adafactor", "activation_checkpointing": True}),
    ],
)
def test_a_training_step_stays_on_the_device(name, precision, options):
    config = TrainConfig(**{"batch_size": 4} | options)
    backend = FakeBackend(precision)
    state = TrainState.allocate(MODELS[name](), config, backend)
    batch = [backend.put(inputs_for(state.model))] * (config.batch_size // 4)
    with NoCopiesFromTheHost():
        results = TrainStep(state, config, backend, seed=0)(batch, 0.01)
    assert {(each.device, each.shape) for each in results.values()} == {(DEVICE, ())}


@pytest.mark.parametrize("name", ["transformer", "split_codes"])
@pytest.mark.parametrize("length", [None, 6])
def test_sampling_and_scoring_stay_on_the_device(name, length):
    sampler = placed(name).sampler(Runtime(length, fetch=fetch))
    draws = [(0, 0), (0, 1)]
    config = SamplingConfig(top_k=9, top_p=0.8)
    codes = np.zeros((2, 3, 3), int)
    given = Start(torch.zeros(2, 3, 3, dtype=torch.long), torch.zeros(2, 3, 3, dtype=torch.bool))
    assert sampler.images(examples([2, 0]), draws, config, given).shape == (2, 3, 3)
    assert sampler.images(every_task()[2:], draws, config).shape == (2, 3, 3)
    assert sampler.texts(codes, draws, config, 2) == [[0, 0], [0, 0]]
    assert len(sampler.scores(codes, [Text([1, 2]), Text([3])])) == 2


@pytest.mark.parametrize("name", ["fsq", "gumbel"])
def test_encoding_and_decoding_stay_on_the_device(name):
    model = placed(name)
    pixels = inputs_for(model)[0].to(DEVICE)
    with torch.no_grad(), NoCopiesFromTheHost():
        copies = model.decode(model.encode(pixels))
    assert (copies.device, copies.shape) == (DEVICE, pixels.shape)


def test_a_flow_model_trains_and_denoises_on_the_device():
    settings = {"num_layers": 1, "stages": ((1, 8),), "embed_dropout": 0.1, "residual_dropout": 0.1}
    vae = autoencoder((4, 4), levels=(5, 6))
    model = Flow(spec(vae, "flow", CONDITIONED, {"shape": [3, 5]}, **settings))
    config = TrainConfig(batch_size=2)
    backend = FakeBackend()
    with unset_fake_temporarily():  # The host makes a batch from real values.
        inputs = model.inputs(examples([2, 0], grid=(4, 4)), None)
    step = TrainStep(TrainState.allocate(model, config, backend), config, backend, seed=0)
    (batch,) = backend.put(inputs)
    with NoCopiesFromTheHost():
        assert step([(batch,)], 0.01)["loss"].device == DEVICE
        denoised = model.denoise(batch.noise, batch.sigma, batch.kept, batch.prompts)
    assert (denoised.device, denoised.shape) == (DEVICE, batch.clean.shape)


def test_pixel_shuffles_keep_channels_last():
    x = torch.empty(2, 8, 8, 12, device=DEVICE).movedim(-1, 1)
    for ours, torchs in [(pixel_shuffle, F.pixel_shuffle), (pixel_unshuffle, F.pixel_unshuffle)]:
        assert ours(x, 2).shape == torchs(x, 2).shape
        assert ours(x, 2).is_contiguous(memory_format=torch.channels_last)


def test_a_tensor_that_is_left_on_the_host_is_caught(monkeypatch):
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda *bounds, device=None: arange(*bounds))
    model = placed("transformer")
    with pytest.raises(RuntimeError, match="two different devices"):
        model(*FakeBackend().put(inputs_for(model)))
