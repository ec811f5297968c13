"""Janus with random weights: drawing beside `transformers`, and LoRA steps at the real 1B shape."""

import resource
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from models.sequences import Example

from benchmarks import shapes
from benchmarks.published import references, stand_ins
from benchmarks.turns import rates, report, timed
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.accelerators import GIB
from infra.devices.backends import Backend
from tasks import load_bundle
from tasks.training.sizing.cost import Cost
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_PROMPTS = ["a photo of a red circle", "a photo of a blue square"]
_PROMPT_TOKENS = 32


def sampling() -> dict[str, Any]:
    """From prompts to pixels, with guidance, on a grid of 16 x 16."""
    shapes.prepare("cpu")
    model = stand_ins.random_janus(stand_ins.janus_config(512, 6, 16, 16384))
    with tempfile.TemporaryDirectory() as folder:
        stand_ins.save_janus(model, Path(folder))
        processor = stand_ins.transformers.JanusProcessor.from_pretrained(folder)
        bundle = load_bundle(f"hf:{folder}", "cpu")

        def theirs() -> None:
            codes = references.janus_draws(model, processor, _PROMPTS, 5, greedy=False)
            references.janus_pixels(model, processor, codes)

        turns = {
            "ours": lambda: len(_PROMPTS) / timed(lambda: bundle.generate(_PROMPTS)),
            "transformers": lambda: len(_PROMPTS) / timed(theirs),
        }
        return report(rates(turns, 3), "transformers", "images a second")


def billion() -> dict[str, Any]:
    """Three steps of one image, as `finetune` takes them in bfloat16."""
    shapes.prepare("cpu")
    run = load_config("finetune", overrides=["dalle.train={batch_size: 1, precision: bf16}"])
    plan, backend = Plan.of(run), Backend.on("auto", "bf16")
    model, config = plan.transformer(), run.dalle.train
    planned = Cost(model, _PROMPT_TOKENS).memory(config, plan.mesh, half=True).total(1)
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend)
    random, vocabulary = np.random.default_rng(0), model.vocabulary
    text = random.integers(vocabulary.text_size, size=_PROMPT_TOKENS).tolist()
    codes = random.integers(vocabulary.image_size, size=vocabulary.num_cells)
    batch = [backend.put(model.inputs([Example("text_to_image", text, codes)], None))]
    step, losses = TrainStep(state, config, backend, 0), []
    seconds = [
        timed(lambda: losses.append(step(batch, config.lr)["loss"].item())) for _ in range(3)
    ]
    return {
        "losses": [round(each, 3) for each in losses],
        "seconds_a_step": round(min(seconds), 1),
        "planned_gib": round(planned / GIB, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB, 1),
    }
