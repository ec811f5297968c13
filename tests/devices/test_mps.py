"""What can be known of Apple's GPU without one, and the sentence for Windows."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flows.planning.device_check import check_gpus
from infra.devices import local_gpus
from infra.devices.backends import Backend, create_backend
from infra.devices.compute import ComputeConfig
from infra.devices.mesh import MeshConfig
from infra.errors import UserError
from models.errors import ModelError
from models.io.devices import choose_device
from models.io.quantizing import check_fits_unquantized
from models.layers.quantized import BITS, QuantizedLinear


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(local_gpus, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 24 * 2**30)


def test_a_mac_takes_its_gpu_unless_it_is_told_not_to(mac):
    backend = create_backend(ComputeConfig(), "auto")
    assert backend.describe() == "on one Apple GPU, in bf16"
    assert backend.accelerator.memory_bytes == 24 * 2**30
    assert not (backend.compiles or backend.has_fused_optimizer)
    assert choose_device("auto").type == "mps"
    assert not ComputeConfig(mesh=MeshConfig(fsdp=2)).uses_apple_gpu
    with local_gpus.hiding_gpus():
        assert choose_device("auto").type == Backend.on("auto").device.type == "cpu"


@pytest.mark.parametrize("format", BITS)
def test_fewer_bits_are_refused_by_name(mac, format):
    with pytest.raises(UserError, match=r"\(mps\) cannot hold frozen weights in fp8 or nf4"):
        Backend.on("mps").prepare(QuantizedLinear(nn.Linear(64, 64), format), False)


def test_a_model_that_is_too_large_to_draw_with_is_refused():
    model = nn.Linear(2**15, 2**15, bias=False, device="meta")
    check_fits_unquantized(model, 5 * 2**30)
    with pytest.raises(ModelError, match=r"take 4\.0 GiB, and Apple's GPU has 3\.0 GiB free"):
        check_fits_unquantized(model, 3 * 2**30)


def test_mps_is_refused_where_it_cannot_be(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="needs a Mac with Apple silicon"):
        check_gpus(ComputeConfig(device="mps"))
    for settings in ({"target": "ray"}, {"mesh": MeshConfig(data=2)}):
        with pytest.raises(UserError, match="mps is one device of this machine"):
            ComputeConfig(device="mps", **settings)


def test_windows_is_pointed_to_wsl():
    script = "import sys; sys.platform = 'win32'; import flows.cli"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = child.stderr.splitlines()
    assert child.returncode and "inside WSL" in line
