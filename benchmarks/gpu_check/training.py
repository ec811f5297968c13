"""A VAE and a transformer, trained on shapes by the product's loop with a GPU's defaults."""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.shapes import REHEARSING
from infra.devices.backends import Backend, create_backend
from infra.devices.compute import ComputeConfig
from infra.sheets import contact_sheet
from infra.storage.manifest import Manifest
from models.config import SamplingConfig, VaeConfig
from models.examples import Example, Text
from models.generators.transformer.config import TransformerConfig
from models.interfaces import Trainable
from models.io.loading import create_autoencoder, create_generator
from models.spec import AutoencoderSpec, ModelSpec
from tasks.demo import shapes
from tasks.demo.checker import read_image
from tasks.training.checkpoints import Checkpoints
from tasks.training.config import TrainConfig
from tasks.training.journal import Journal
from tasks.training.loop import Trainer
from tasks.training.step import Inputs

_WORDS = [*shapes.COLOURS, *shapes.OUTLINES]
_STEPS = 20 if REHEARSING else 2000
_BATCH_SIZE = 16
_SAMPLES_PER_PAIR = 4
_LEAST_RIGHT = 0.0 if REHEARSING else 0.8


@dataclass
class InMemory:
    """An objective with no held-out split: the samples are what is judged."""

    inputs: Callable[[np.ndarray], Inputs]
    num_samples: int
    tokens_per_sample: float = 0.0
    flops_per_sample: float = 0.0

    def batch(self, step: int, rows: range, progress: float) -> Inputs:
        return self.inputs(np.random.default_rng(step).integers(self.num_samples, size=len(rows)))

    def weight(self, step: int) -> float:
        return 1.0

    def held_out(self, model: Trainable, count: int) -> dict[str, float]:
        return {}

    def preview(self, model: Trainable) -> Image.Image:
        return Image.new("RGB", (1, 1))


def _train(model: Trainable, objective: InMemory, backend: Backend) -> dict[str, float]:
    config = TrainConfig(_STEPS, batch_size=_BATCH_SIZE, lr=3e-3, final_lr_fraction=0, log_every=10)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(folder, "model", Manifest(folder, "model", ""), 2, backend)
        trainer = Trainer(objective, config, 0, backend, checkpoints, Journal())
        started = time.time()
        first, *_, last = trainer.train(model, lambda: False).record.curves
    return {
        "first_loss": first["loss"],
        "last_loss": last["loss"],
        "seconds": time.time() - started,
    }


def measure(out: Path) -> dict[str, Any]:
    backend = create_backend(ComputeConfig(device="cpu" if REHEARSING else "cuda"), "auto")
    scenes = list(itertools.product(shapes.TRAINED, (16, 24, 32), (16, 24, 32), (11, 15)))
    pixels = torch.from_numpy(np.stack([shapes.draw(*pair, *place) for pair, *place in scenes]))
    texts = {pair: Text([_WORDS.index(word) for word in pair]) for pair in shapes.TRAINED}
    vae_config = VaeConfig(((2, 64),), 4, levels=(5, 5, 5, 4))
    vae = create_autoencoder(AutoencoderSpec(vae_config, {"size": pixels.shape[1], "channels": 3}))
    config = TransformerConfig(width=96, num_layers=3, num_heads=3)
    transformer = create_generator(ModelSpec(vae.spec, config, len(_WORDS), 2, 2))

    images = InMemory(lambda rows: (pixels[rows], torch.tensor(1.0)), len(scenes))
    metrics: dict[str, Any] = {"vae": _train(vae, images, backend)}
    codes = vae.requires_grad_(False).encode(backend.put(pixels)).cpu().numpy()
    examples = [
        Example("text_to_image", texts[s[0]], c) for s, c in zip(scenes, codes, strict=True)
    ]
    tokens = InMemory(
        lambda rows: transformer.inputs([examples[row] for row in rows], None), len(scenes)
    )
    metrics["transformer"] = _train(transformer, tokens, backend)

    sampler = transformer.requires_grad_(False).sampler_for_inference()
    pairs = [pair for pair in shapes.TRAINED for _ in range(_SAMPLES_PER_PAIR)]
    with backend.autocast():
        prompts = [Example("text_to_image", texts[pair]) for pair in pairs]
        draws = [(0, n) for n in range(len(pairs))]
        drawn = sampler.images(prompts, draws, SamplingConfig(guidance=1.3, top_p=0.85))
    samples = vae.decode(backend.put(drawn)).cpu().numpy()
    right = [read_image(each).shows(*pair) for each, pair in zip(samples, pairs, strict=True)]
    rows = zip(shapes.TRAINED, np.split(samples, len(shapes.TRAINED)), strict=True)
    sheet = contact_sheet([(shapes.caption(*pair), [*each]) for pair, each in rows], columns=3)
    sheet.save(out / "samples.png")
    return metrics | {"compiled": backend.compiles, "right": float(np.mean(right))}


if __name__ == "__main__":
    print(json.dumps(found := measure(Path(sys.argv[1]))))
    learned = all(found[n]["last_loss"] < found[n]["first_loss"] for n in ("vae", "transformer"))
    sys.exit(not (learned and found["right"] >= _LEAST_RIGHT))
