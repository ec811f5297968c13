"""A device whose tensors have shapes and no values, so that a model of any size runs in seconds.

It is called `cpu:1`, since autocast does nothing on `meta` and a fake `cuda` needs a driver. The
host keeps real tensors, and mixing one of those with the device's raises, as it does on a GPU.
"""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from benchmarks.peak_memory import PeakMemory
from infra.devices.backends import Backend
from models.generators.autoregressive import AutoregressiveGenerator
from models.io.weights import named_tensors

DEVICE = torch.device("cpu", 1)
aten = torch.ops.aten
PRODUCTS = {
    aten.mm: 2,
    aten.bmm: 2,
    aten.addmm: 3,
    aten.baddbmm: 3,
    aten.convolution: 2,
    aten._scaled_dot_product_flash_attention_for_cpu: 3,
}
"""How many of each one's arguments must have the same type. Fake tensors do not check that."""


class FakeGpu(PeakMemory):
    """Counts the device's memory, and notes the precisions of its products."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.products = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        target = kwargs.get("device")
        if FakeTensor not in types and target != DEVICE:
            return func(*args, **kwargs)
        if func is aten._to_copy.default and target not in (None, args[0].device):
            options = {"dtype": kwargs.get("dtype") or args[0].dtype, "device": target}
            return self.__torch_dispatch__(aten.zeros.default, (), (args[0].shape,), options)
        result = self._fake.dispatch(func, types, args, kwargs)
        self.count(result)
        if count := PRODUCTS.get(func.overloadpacket):
            dtypes = {each.dtype for each in args[:count]}
            assert len(dtypes) == 1, f"{func} is given {dtypes}."
            self.products |= dtypes
        return result


class FakeBackend(Backend):
    def __init__(self, precision):
        super().__init__(DEVICE, precision)

    def prepare(self, model, recompute):
        self._wrap(model.blocks(), recompute)
        for name, meta in named_tensors(model).items():
            owner, _, own = name.rpartition(".")
            fake = torch.empty(meta.shape, dtype=meta.dtype, device=DEVICE)
            if isinstance(meta, nn.Parameter):
                fake = nn.Parameter(fake, meta.requires_grad)
            setattr(model.get_submodule(owner), own, fake)

    def fill(self, tensor, read):
        pass

    def put(self, batch):
        return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), batch)


@contextlib.contextmanager
def fake_gpu():
    """Yield a `FakeGpu`, with the few things changed that torch does differently on a CPU."""

    def in_float32(function):  # As autocast computes it on a GPU.
        def widened(*given, **named):
            return function(*tree_map_only(torch.Tensor, torch.Tensor.float, given), **named)

        return widened

    def tensor(data, dtype=None, device=None, real=torch.tensor):  # It moves data unobserved.
        return real(data, dtype=dtype).to(device)

    def new_tensor(like, data):
        return tensor(data, like.dtype, like.device)

    def record(step):  # The replays of a CUDA graph take no more memory than its first step.
        step()
        return lambda: None

    def sampler(model, runtime):
        return model.sampler_class(model, runtime, record)

    with (
        mock.patch.object(F, "layer_norm", in_float32(F.layer_norm)),
        mock.patch.object(F, "group_norm", in_float32(F.group_norm)),
        mock.patch.object(torch, "tensor", tensor),
        mock.patch.multiple(FakeTensor, is_cpu=False, new_tensor=new_tensor),
        mock.patch.object(AutoregressiveGenerator, "sampler", sampler),
        FakeGpu() as gpu,
    ):
        yield gpu
