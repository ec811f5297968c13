"""FLUX.2 klein with random weights: LoRA and drawing beside the libraries, and a second run."""

import copy
import functools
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
from models.config import SamplingConfig
from models.examples import STATES, Example, Text
from models.generators.diffusers.klein import FAMILY
from models.io.loading import create_generator, trainable_generator
from models.io.weights import Box, Weights
from models.layers.onednn import fastest_matmuls
from models.spec import ModelSpec
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_ROUNDS = 2
_EXTRAPOLATED = 0.6
_RANK = 16
_NUM_IMAGES, _NUM_NEW = 200, 10


class _InMemory(Weights):
    def __init__(self, denoiser: torch.nn.Module) -> None:
        self._tensors = denoiser.state_dict(prefix="model.")

    def __contains__(self, name: str) -> bool:
        return name.replace(".base_layer", "") in self._tensors

    def read(self, name: str, shape: Sequence[int], box: Box | None = None) -> torch.Tensor:
        return self._tensors[name.replace(".base_layer", "")][box or ...]


def _cut_klein(size: int, dtype: torch.dtype) -> tuple[Any, ModelSpec]:
    """Make a klein of the published width, with one block of each kind, for images of this side."""
    pipeline = klein()
    config = {**FAMILY.published_configs["denoiser"], "num_layers": 1, "num_single_layers": 1}
    if shapes.REHEARSING:
        config |= {"num_attention_heads": 1, "joint_attention_dim": 48}
    with torch.device("meta"):
        denoiser: Any = diffusers.Flux2Transformer2DModel(**config)
    denoiser.type(dtype).to_empty(device="cpu").requires_grad_(False)
    for weight in denoiser.parameters():
        # Drawing every value would take longer than a step, so each row is a window of one draw.
        values = torch.randn(len(weight) + weight.shape[-1]) / weight.shape[-1] ** 0.5
        weight[:] = values.as_strided(weight.shape, (1, 1)) if weight.ndim > 1 else 1
    pipeline.transformer = denoiser
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, spec_of("klein", pipeline, (size, size))


def _text_states(pipeline: Any, spec: ModelSpec, count: int) -> torch.Tensor:
    return torch.randn(count, spec.max_text_tokens, pipeline.transformer.config.joint_attention_dim)


def step() -> dict[str, Any]:
    """Time steps of one image at 512 px, in the recipe's precision, with the inputs in memory."""
    backend = shapes.prepare("cpu", "fast")
    pipeline, spec = _cut_klein(512, backend.dtype)
    spec = replace(spec, lora={"rank": _RANK, "alpha": _RANK})
    latents = torch.randn(1, spec.latents.channels, *spec.grid)
    states = _text_states(pipeline, spec, 1)
    makers = {
        "ours, keeping": functools.partial(_our_step, recomputed_share=0),
        "ours, recomputing half": functools.partial(_our_step, recomputed_share=0.5),
        "ours, recomputing": functools.partial(_our_step, recomputed_share=1),
        "plain, keeping": functools.partial(_plain_step, recompute=False),
        "plain, recomputing": functools.partial(_plain_step, recompute=True),
    }
    steps = {name: make(spec, pipeline, backend, latents, states) for name, make in makers.items()}
    peaks = {}
    for name, take in steps.items():
        with PeakMemory() as memory:
            take()
        peaks[name] = round(memory.peak / 2**20)
    found = rates({name: lambda f=take: 60 / timed(f) for name, take in steps.items()}, _ROUNDS)
    peers = {"keeping": "keeping", "recomputing half": "recomputing", "recomputing": "recomputing"}
    ratios = {way: found[f"ours, {way}"] / found[f"plain, {peer}"] for way, peer in peers.items()}
    return {
        "ratios": {way: round(ratio, 2) for way, ratio in ratios.items()},
        "images_a_minute": {name: round(rate, 2) for name, rate in found.items()},
        "peak_mib_above_the_weights": peaks,
        "precision": str(backend.dtype),
    }


def drawing() -> dict[str, Any]:
    """Time guided steps at 256 px, in float32 as a CPU draws, without the encoders and decoder."""
    backend = shapes.prepare("cpu")
    pipeline, spec = _cut_klein(256, backend.dtype)
    model: Any = create_generator(spec).requires_grad_(False)
    model.model.load_state_dict(pipeline.transformer.state_dict(), assign=True)
    sampler = model.eval().sampler_for_inference()
    wanted, unwanted = _text_states(pipeline, spec, 2)
    # A text without ids would count as empty, and get no guidance.
    text = Text((1,), {STATES: wanted.numpy()}, blank=Text((), {STATES: unwanted.numpy()}))
    drawn = {}

    def ours(steps: int, extrapolate: float = 0) -> None:
        config = SamplingConfig(guidance=4, steps=steps, extrapolate=extrapolate)
        drawn["ours", steps] = sampler.images([Example("text_to_image", text)], [(0, 0)], config)

    def keep(_pipeline: Any, _step: int, _time: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        drawn["pipeline", 1] = tensors["latents"]
        return {}

    def theirs() -> None:
        pipeline(
            prompt_embeds=wanted[None],
            negative_prompt_embeds=unwanted[None],
            height=256,
            width=256,
            num_inference_steps=1,
            guidance_scale=4,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
            callback_on_step_end=keep,
        )

    turns = {
        "ours": lambda: 60 / timed(lambda: ours(1)),
        "pipeline": lambda: 60 / timed(theirs),
        "pipeline with our matrix kernels": lambda: 60 / timed(fastest_matmuls()(theirs)),
    }
    found = rates(turns, _ROUNDS)
    found[f"ours with extrapolate={_EXTRAPOLATED}"] = 600 / timed(lambda: ours(10, _EXTRAPOLATED))
    gap = drawn["ours", 1].flatten(1, 2) - drawn["pipeline", 1]
    error = (gap.norm() / drawn["pipeline", 1].norm()).item()
    return report(found, "pipeline", "steps a minute") | {"relative_error": float(f"{error:.1e}")}


def _our_step(
    spec: Any,
    pipeline: Any,
    backend: Backend,
    latents: torch.Tensor,
    states: torch.Tensor,
    recomputed_share: float,
) -> Callable[[], object]:
    config = load_config("lora").dalle.train
    config = replace(config, batch_size=len(latents), recomputed_share=recomputed_share)
    config = replace(config, activation_checkpointing=recomputed_share > 0)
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
    spec: Any,
    pipeline: Any,
    backend: Backend,
    latents: torch.Tensor,
    states: torch.Tensor,
    recompute: bool,
) -> Callable[[], object]:
    """The loop that anyone would write with `diffusers` and `peft`, on the same layers."""
    model = copy.deepcopy(pipeline.transformer).requires_grad_(False)
    layers = r".*attn\.(to_q|to_k|to_v|to_out\.0|to_qkv_mlp_proj)|single.*attn\.to_out"
    model.add_adapter(peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=layers))
    if recompute:
        model.enable_gradient_checkpointing()
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.data = each.data.float()
    optimizer = torch.optim.AdamW(trained, 1e-4)

    def predict(**inputs: Any) -> Any:
        with backend.autocast():
            return model(**inputs)

    def train() -> float:
        noise, levels = torch.randn_like(latents), torch.rand(len(latents))
        (velocity,) = predict(
            hidden_states=pipeline._pack_latents(latents.lerp(noise, levels.view(-1, 1, 1, 1))),
            timestep=levels,
            encoder_hidden_states=states,
            txt_ids=pipeline._prepare_text_ids(states),
            img_ids=pipeline._prepare_latent_ids(latents),
            return_dict=False,
        )
        loss = F.mse_loss(velocity.float(), pipeline._pack_latents(noise - latents))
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
