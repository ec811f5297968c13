"""A small FLUX.2 klein that draws emoji on coloured backgrounds, for `subjects` to tune.

It has the real class and Stable Diffusion's autoencoder, and its text encoder stays random.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.published.klein_transfer import autoencoder
from benchmarks.published.pipelines import klein
from flows.pipeline import pipeline
from tasks.inference.publishing.export import export_model

SIZE = 64
BACKGROUNDS = {
    "white": (245, 245, 245),
    "black": (15, 15, 15),
    "red": (200, 30, 30),
    "green": (30, 150, 60),
    "blue": (30, 80, 210),
    "yellow": (245, 220, 40),
}
SCENE = "{} on a {colour} background"
_KNOWN = {
    "animal": "mouse,cow,tiger,rabbit,cat,dragon,whale,snail,horse,sheep,monkey,chicken,dog,pig,"
    "elephant,honeybee,fish,turtle,baby chick,bird,koala,dolphin,cat face,dog face,pig face,"
    "monkey face,bear face,lion face,duck,butterfly",
    "food": "tomato,grapes,watermelon,lemon,banana,green apple,strawberry,hamburger,bread,doughnut",
}
_IMAGES_OF_EACH = 54
_SETTINGS = [
    f"data={{image_size: {SIZE}, fit: crop, eval_fraction: 0.01}}",
    "dalle.lora.rank=null",
    "dalle.text.max_tokens=10",
    "dalle.train={steps: 4000, epochs: null, batch_size: 32, lr: 6.0e-3, optimizer: muon}",
    "dalle.train={precision: fp32, eval_every: 1000, log_every: 100}",
    "evaluate={num_prompts: 8, samples_per_prompt: 2, task_samples: 2, batch_size: 16}",
    "sampling={steps: 20, guidance: 2}",
]


def read_emoji(source: Path) -> dict[str, Path]:
    """Return the files of Twemoji by their names."""
    rows = map(json.loads, (source / "captions.jsonl").read_text("utf-8").splitlines())
    return {row["caption"]: source / row["image_path"] for row in rows}


def pose(emoji: Path, colour: str, rng: np.random.Generator) -> Image.Image:
    """Put an emoji on a background, at a random size, angle and place."""
    side = round(SIZE * rng.uniform(0.65, 0.8))
    figure = Image.open(emoji).convert("RGBA").resize((side, side), Image.Resampling.LANCZOS)
    figure = figure.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC)
    left, top = (SIZE - side) // 2 + rng.integers(-4, 5, 2)
    image = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[colour])
    image.paste(figure, (int(left), int(top)), figure)
    return image


def pretrain(source: Path, folder: Path) -> Path:
    """Return the folder of the base, which is trained unless it is there."""
    base = folder / "base"
    if base.exists():
        return base
    data = folder / "known"
    blank = folder / "blank"
    if not blank.exists():
        images, captions = _write_known(read_emoji(source), data)
        _write_blank(images, captions, blank)
    settings = [f"dalle.init=hf:{blank}", *_SETTINGS]
    export_model(pipeline("lora", str(data), "base", settings)["model"], base, merge=True)
    return base


def _write_known(emoji: dict[str, Path], folder: Path) -> tuple[list[Image.Image], list[str]]:
    """Write the images to pretrain on. Each is called by its name and by its kind."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    images = []
    all_captions = []
    for kind, names in _KNOWN.items():
        for name in names.split(","):
            for number in range(_IMAGES_OF_EACH):
                colour = list(BACKGROUNDS)[number % len(BACKGROUNDS)]
                captions = [SCENE.format(each, colour=colour) for each in (name, kind)] + [name]
                images.append(pose(emoji[name], colour, rng))
                images[-1].save(folder / f"{name}-{number}.png")
                (folder / f"{name}-{number}.txt").write_text("\n".join(captions), "utf-8")
                all_captions += captions
    return images, all_captions


@torch.no_grad()
def _write_blank(images: Sequence[Image.Image], captions: Sequence[str], folder: Path) -> None:
    """Write an untrained pipeline, whose tokenizer has a token for each word of the captions."""
    torch.manual_seed(0)
    blank = klein(width=128, depth=2, vae=autoencoder(torch.from_numpy(np.array(images))))
    blank.tokenizer = blank.tokenizer.train_new_from_iterator(captions, 600)
    blank.tokenizer.chat_template = "{{ messages[0].content }}"
    blank.text_encoder.resize_token_embeddings(len(blank.tokenizer)).weight.normal_()
    blank.save_pretrained(folder)
