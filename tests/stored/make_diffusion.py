"""`python -m tests.stored.make_diffusion NAME` keeps a workspace as NAME.tar.xz.

It holds a flow model on continuous latents with buckets, and a subject's LoRA on a small klein,
with their images and their `TESSERA_HOME`. Never make an old one again.
"""

import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks.published.pipelines import random_pipeline
from tasks import load_bundle
from tests.frames import LANDSCAPE, PORTRAIT, SQUARE, write_frames
from tests.in_process import InProcess
from tests.pipelines.support import brief_subject, save_judges
from tests.stored.make_home import PROMPT, place_of
from tests.stored.make_published import coarse

LATENTS = [
    "data={image_size: 32, fit: bucket, eval_fraction: 0.3}",
    "vae.model={type: kl, stages: [[1, 8], [2, 8]], latent_channels: 3}",
    "vae.train={steps: 6, batch_size: 4, checkpoint_every: 2, lr: 0.01, warmup_steps: 0}",
    "dalle.model={type: flow, patch_size: 2, width: 24, num_layers: 1, num_heads: 2}",
    "dalle.train={steps: 8, batch_size: 4, checkpoint_every: 2, lr: 0.01, warmup_steps: 0}",
    "evaluate={samples_per_prompt: 1, prompts: [a red circle], task_samples: 2}",
    "sampling.steps=2",
]
"""What makes the recipe `smoke` train a flow model on the latents of its own autoencoder."""
MODELS = ("latents", "subject")


def run(pipeline, place, name, *changes):
    if name == "latents":
        return pipeline.run("smoke", place / "frames", name, [*LATENTS, *changes])
    brief = brief_subject(place / "klein", place / "judges")
    return pipeline.run("subject", place / "photos", name, [*brief, *changes])


def main(name):
    place = place_of(name)
    place.mkdir()
    write_frames(place / "frames", [LANDSCAPE] * 16 + [PORTRAIT] * 12)
    write_frames(place / "photos", [SQUARE] * 5)
    klein = random_pipeline("klein")
    for part in (klein.transformer, klein.text_encoder):
        coarse(part)
    klein.save_pretrained(place / "klein")
    save_judges(place / "judges", place / "klein")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(place / "home"))
        pipeline = InProcess(patch)
        for model in MODELS:
            bundle = load_bundle(run(pipeline, place, model)["model"], "cpu")
            np.save(place / f"{model}.npy", np.stack(bundle.generate(PROMPT, 2)))
    for scratch in ("home/cache", "home/locks"):
        shutil.rmtree(place / scratch, ignore_errors=True)
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
        archive.add(place, ".")
    shutil.rmtree(place)


if __name__ == "__main__":
    main(sys.argv[1])
