"""Training, encoding and drawing, alone and beside a process that keeps one core busy."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import shapes
from benchmarks.recipe_steps import autoencoder_stepper, generator_stepper
from models.config import SamplingConfig
from models.examples import Example, Text

_SETTINGS = {"ours": {}, "plain": {"GOMP_SPINCOUNT": "300000"}}  # That is OpenMP's own default.
# The first seconds are not timed, since a process takes one to notice that the cores are free.
_SECONDS_TO_SETTLE, _SECONDS_TIMED = (0.01, 0.01) if shapes.REHEARSING else (1.5, 3.0)
_COUNT = 32


def measure() -> dict[str, Any]:
    """Return images a second. OpenMP reads its settings once, so each has a process."""
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", __name__]
    return {
        name: json.loads(subprocess.check_output(command, env=inherited | variables))
        for name, variables in _SETTINGS.items()
    }


def _measure_here() -> dict[str, dict[str, float]]:
    shapes.prepare("cpu")
    results = {}
    for name, work in _activities().items():
        alone = _images_a_second(work)
        with _one_busy_core():
            busy = _images_a_second(work)
        found = {"alone": alone, "busy": busy, "share_kept": busy / alone}
        results[name] = {key: round(value, 2) for key, value in found.items()}
    return results


def _activities() -> dict[str, Callable[[], object]]:
    """Each does `_COUNT` images: a step of `flow`, and the codes of `small`'s two models."""
    vae = autoencoder_stepper("small").model.eval()
    pixels = torch.randint(256, (_COUNT, *vae.spec.image_shape), dtype=torch.uint8)
    sampler = generator_stepper("small").model.eval().sampler_for_inference()
    # A few rows of cells stand for an image, or one turn might take minutes beside that process.
    examples = [Example("text_to_image", Text([1, 2, 3]), grid=(2, 8))] * _COUNT
    keys = [(0, index) for index in range(_COUNT)]
    return {
        "training": generator_stepper("flow", f"dalle.train.batch_size={_COUNT}").take,
        "encoding": torch.no_grad()(lambda: vae.encode(pixels)),
        "drawing": lambda: sampler.images(examples, keys, SamplingConfig()),
    }


def _images_a_second(work: Callable[[], object]) -> float:
    for seconds in (_SECONDS_TO_SETTLE, _SECONDS_TIMED):
        started = time.monotonic()
        num_turns = 0
        while not num_turns or time.monotonic() < started + seconds:
            work()
            num_turns += 1
    return num_turns * _COUNT / (time.monotonic() - started)


@contextlib.contextmanager
def _one_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    print(json.dumps(_measure_here()))
