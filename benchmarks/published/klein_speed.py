"""LoRA on FLUX.2 klein with random weights: a step beside a plain loop, and a second run."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks import shapes
from benchmarks.peak_memory import PeakMemory
from benchmarks.published.pipelines import klein, spec_of
from benchmarks.turns import rates, report, timed
from flows.config import load_config
from infra.devices.backends import Backend
from models.examples import STATES, Example, Text
from models.io.loading import trainable_generator
from models.io.weights import Box, Weights
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_SIZE = 256
_RANK = 16
_NUM_IMAGES, _NUM_NEW = 200, 10


class _InMemory(Weights):
    def __init__(self, denoiser: torch.nn.Module) -> None:
        self._tensors = denoiser.state_dict(prefix="model.")

    def __contains__(self, name: str) -> bool:
        return name.replace(".base_layer", "") in self._tensors

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> torch.Tensor:
        return self._tensors[name.replace(".base_layer", "")][box or ...]


def step() -> dict[str, Any]:
    """Time steps of two images at the recipe's settings. Both sides have their inputs in memory."""
    backend = shapes.prepare("cpu")
    pipeline = klein(width=384, depth=2)
    spec = replace(spec_of("klein", pipeline, (_SIZE, _SIZE)), lora={"rank": _RANK, "alpha": _RANK})
    latents = torch.randn(2, spec.latents.channels, *spec.grid)
    states = torch.randn(2, spec.max_text_tokens, pipeline.transformer.config.joint_attention_dim)
    results = {}
    for recompute in (False, True):
        makers = {
            "ours": lambda r=recompute: _our_step(spec, pipeline, backend, latents, states, r),
            "plain loop": lambda r=recompute: _plain_step(pipeline, latents, states, r),
        }
        steps, peaks = {}, {}
        for name, make in makers.items():
            with PeakMemory() as memory:
                steps[name] = make()
                for _ in range(2):  # The first makes the optimizer's state.
                    steps[name]()
            peaks[name] = round(memory.peak / 2**20)
        turns = {name: lambda step=step: 2 / timed(step) for name, step in steps.items()}
        found = report(rates(turns, 5), "plain loop", "images a second") | {"peak_mib": peaks}
        results["recomputing" if recompute else "keeping activations"] = found
    return results


def _our_step(
    spec: Any,
    pipeline: Any,
    backend: Backend,
    latents: torch.Tensor,
    states: torch.Tensor,
    recompute: bool,
) -> Callable[[], object]:
    config = replace(load_config("lora").dalle.train, activation_checkpointing=recompute)
    model = trainable_generator(spec)
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend, _InMemory(pipeline.transformer))
    examples = [
        Example("text_to_image", Text((), {STATES: text}), image, noise_key=(row,))
        for row, (image, text) in enumerate(
            zip(latents.movedim(1, -1).numpy(), states.numpy(), strict=True)
        )
    ]
    train = TrainStep(state, config, backend, 0)
    return lambda: train([backend.put(model.inputs(examples, None))], config.lr)["loss"].item()


def _plain_step(
    pipeline: Any, latents: torch.Tensor, states: torch.Tensor, recompute: bool
) -> Callable[[], object]:
    """The loop that anyone would write with `diffusers` and `peft`, on the same layers."""
    model = copy.deepcopy(pipeline.transformer).requires_grad_(False)
    layers = r".*attn\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj)|single.*attn\.to_out"
    model.add_adapter(peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=layers))
    if recompute:
        model.enable_gradient_checkpointing()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4)

    def train() -> float:
        noise, levels = torch.randn_like(latents), torch.rand(len(latents))
        (velocity,) = model(
            hidden_states=pipeline._pack_latents(latents.lerp(noise, levels.view(-1, 1, 1, 1))),
            timestep=levels,
            encoder_hidden_states=states,
            txt_ids=pipeline._prepare_text_ids(states),
            img_ids=pipeline._prepare_latent_ids(latents),
            return_dict=False,
        )
        loss = F.mse_loss(velocity, pipeline._pack_latents(noise - latents))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return train


def second_run() -> dict[str, Any]:
    """Time the command until it starts to train, and again after ten images are added.

    The autoencoder has the published size. The text encoder is tiny, which favours the first run.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        klein(vae=diffusers.AutoencoderKLFlux2()).save_pretrained(folder / "base")
        changes = [f"dalle.init=hf:{folder / 'base'}", "data.image_size=128", "compute.device=cpu"]
        changes += ["dalle.train.steps=1", "sampling.steps=2", "dalle.lora.checkpoints=1"]
        command = [
            str(Path(sys.executable).with_name("tessera")),
            "run",
            "lora",
            "--data",
            "images",
        ]
        command += ["--until", "train_dalle", *(f"--set={each}" for each in changes)]
        options: dict[str, Any] = {"env": os.environ | {"TESSERA_HOME": scratch}, "cwd": scratch}
        seconds = []
        for numbers in (range(_NUM_IMAGES), range(_NUM_IMAGES, _NUM_IMAGES + _NUM_NEW)):
            _write_images(folder / "images", numbers)
            seconds.append(_seconds_until_training(command, **options))
    first, second = (round(each, 1) for each in seconds)
    return {"first_seconds": first, "second_seconds": second, "ratio": round(first / second, 1)}


def _seconds_until_training(command: list[str], **options: Any) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=2, stderr=subprocess.PIPE, text=True, **options) as run:
        times = [time.perf_counter() for line in run.stderr or () if line.startswith("Training on")]
    if run.returncode or not times:
        raise subprocess.CalledProcessError(run.returncode, command)
    return times[0] - started


def _write_images(folder: Path, numbers: range) -> None:
    folder.mkdir(exist_ok=True)
    for number in numbers:
        colours = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
        image = Image.fromarray(colours).resize((512, 512), Image.Resampling.BICUBIC)
        image.save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"the pattern with the number {number}")
