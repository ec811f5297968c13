"""The models that are timed: ours, and a `transformers` Llama with as many parameters."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from infra.devices.backends import Backend
from infra.runtime.memory import tune_for_compute
from models.config import VaeConfig
from models.generators.transformer.config import TransformerConfig
from models.interfaces import Generator
from models.io.loading import create_generator
from models.spec import AutoencoderSpec, ModelSpec

TEXT_SIZE = 50_258
REHEARSING = bool(os.environ.get("TESSERA_REHEARSE"))
"""Whether the CPU and a tiny model stand in for a GPU and a large one."""


@dataclass(frozen=True)
class Shape:
    caption: int
    text_slots: int
    grid: int
    num_codes: int
    batch_size: int
    width: int = 512
    num_layers: int = 6
    num_heads: int = 8

    @property
    def config(self) -> TransformerConfig:
        return TransformerConfig(
            width=self.width, num_layers=self.num_layers, num_heads=self.num_heads
        )

    @property
    def flops(self) -> float:
        """Of training on a sample, without the half of attention that is masked."""
        estimate = self.ours().estimate(self.caption)
        return estimate.flops - 6 * self.num_layers * self.width * estimate.tokens**2

    def ours(self) -> Generator:
        vae = VaeConfig(((1, 8),), quantizer="gumbel", num_codes=self.num_codes)
        autoencoder = AutoencoderSpec(vae, {"size": 2 * self.grid, "channels": 3})
        return create_generator(
            ModelSpec(autoencoder, self.config, TEXT_SIZE, self.text_slots, self.caption)
        )

    def llama(self, device: torch.device) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes: dict[str, Any] = {
            "vocab_size": TEXT_SIZE + self.num_codes,
            "hidden_size": self.width,
            "intermediate_size": self.config.inner_width,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
        }
        with device:
            return LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None))


EXAMPLE = Shape(caption=12, text_slots=256, grid=4, num_codes=512, batch_size=32)
DENSE = Shape(caption=64, text_slots=64, grid=16, num_codes=8192, batch_size=8)
BILLION = Shape(64, 64, 32, 8192, batch_size=16, width=2048, num_layers=16, num_heads=16)
if REHEARSING:
    BILLION = Shape(4, 4, 4, 64, batch_size=2, width=32, num_layers=1, num_heads=2)


def prepare(device: str, precision: str = "auto") -> Backend:
    """Tune this process, for the peers as for us, and return its backend."""
    tune_for_compute()
    torch.manual_seed(0)
    backend = Backend.on("cpu" if REHEARSING else device, precision)
    backend.compiles = backend.can_compile
    return backend


def wait(backend: Backend) -> None:
    if backend.device.type == "cuda":
        torch.cuda.synchronize()


def count(model: torch.nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())
