"""Faults of known kinds, planted among captioned photographs."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

_BLANKS = 12


def spoiled_copy(image: Image.Image, kind: str, chance: random.Random) -> tuple[Image.Image, int]:
    """Return a copy such as the web makes, and the JPEG quality to save it with."""
    if kind in ("cropped", "all"):
        left, top, right, bottom = (round(chance.uniform(0, 0.08) * n) for n in image.size * 2)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind in ("resized", "all"):
        scale = chance.choice([0.5, 0.6, 0.75, 0.9, 1.5])
        filters = [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]
        size = round(scale * image.width), round(scale * image.height)
        image = image.resize(size, chance.choice(filters))
    return image, {"recompressed": chance.randint(25, 70), "all": 70}.get(kind, 90)


def blank(number: int) -> Image.Image:
    """Return a transparent image, one pixel, white on nothing, a colour, or a sensor's noise."""
    noise = np.random.default_rng(number).normal(12, 3, (128, 128, 3)).clip(0, 255)
    art = Image.new("RGBA", (128, 128))
    art.paste((255, 255, 255, 255), (20 + number, 30, 90, 100))
    return [
        Image.new("RGBA", (100 + number, 100)),
        Image.new("RGB", (1, 1), (20 * number, 0, 0)),
        art,
        Image.new("RGB", (128, 128), (0, 20 * number, 200)),
        Image.fromarray(noise.astype(np.uint8)),
    ][number % 5]


def plant(source: Path, dest: Path, count: int, seed: int) -> dict[str, str]:
    """Write `count` of the images in a folder with `captions.jsonl`, and faults among them.

    A tenth get a copy, and a twentieth another image's caption. Returns each fault by its file.
    """
    chance = random.Random(seed)
    faults = {}
    rows = [json.loads(line) for line in (source / "captions.jsonl").read_text().splitlines()]
    rows = chance.sample(rows, min(count, len(rows)))
    captions = sorted({row["caption"] for row in rows})
    written = {}
    dest.mkdir(parents=True)
    for number, row in enumerate(rows):
        path = source / row["image_path"]
        name = f"{number:05}.jpg"
        (dest / name).write_bytes(path.read_bytes())
        written[name] = row["caption"]
        if number % 10 == 0:
            kind = ("resized", "recompressed", "cropped", "all")[number // 10 % 4]
            image, quality = spoiled_copy(Image.open(path), kind, chance)
            copy = f"{number:05}-copy.jpg"
            image.save(dest / copy, quality=quality)
            written[copy] = row["caption"]
            faults[copy] = kind
        elif number % 20 == 1:
            written[name] = chance.choice([each for each in captions if each != row["caption"]])
            faults[name] = "wrong caption"
    for number in range(_BLANKS):
        name = f"blank-{number}.png"
        blank(number).save(dest / name)
        written[name] = chance.choice(captions)
        faults[name] = "blank"
    lines = (json.dumps({"image_path": name, "caption": text}) for name, text in written.items())
    (dest / "captions.jsonl").write_text("\n".join(lines))
    return faults
