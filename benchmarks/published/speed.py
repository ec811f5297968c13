"""Janus with random weights: drawing beside `transformers`, and LoRA steps at the real 1B shape."""

import resource
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import shapes
from benchmarks.published import references, stand_ins
from benchmarks.turns import rates, report, timed
from flows.config import load_config
from flows.planning.plan import Plan
from infra.devices.accelerators import GIB
from infra.devices.backends import Backend
from models.examples import Example, Text
from tasks import load_bundle
from tasks.training.sizing.cost import Cost
from tasks.training.state import TrainState, initialise
from tasks.training.step import TrainStep

_PROMPTS = ["a photo of a red circle", "a photo of a blue square"]
_PROMPT_TOKENS = 32


def sampling() -> dict[str, Any]:
    """Time drawing from prompts to pixels, with guidance, on a grid of 16 x 16."""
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
    """Time three steps of one image, as `finetune` takes them in bfloat16."""
    shapes.prepare("cpu")
    run = load_config("finetune", overrides=["dalle.train={batch_size: 1, precision: bf16}"])
    plan = Plan.of(run)
    backend = Backend.on("auto", "bf16")
    model = plan.generator()
    config = run.dalle.train
    planned = Cost(model, _PROMPT_TOKENS).memory(config, plan.mesh, half=True).total(1)
    state = TrainState.allocate(model, config, backend)
    initialise(model, 0, backend)
    rng = np.random.default_rng(0)
    text = Text(rng.integers(model.spec.text_size, size=_PROMPT_TOKENS).tolist())
    codes = rng.integers(model.spec.latents.num_codes, size=model.spec.grid)
    batch = [backend.put(model.inputs([Example("text_to_image", text, codes)], None))]
    step = TrainStep(state, config, backend, 0)
    losses = []
    seconds = [
        timed(lambda: losses.append(step(batch, config.lr)["loss"].item())) for _ in range(3)
    ]
    return {
        "losses": [round(each, 3) for each in losses],
        "seconds_a_step": round(min(seconds), 1),
        "planned_gib": round(planned / GIB, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB, 1),
    }
