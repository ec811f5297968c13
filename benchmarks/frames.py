"""Whether a model that learned from buckets fills each frame without stretching what it draws.

    python -m benchmarks.frames FOLDER RECIPE [KEY=VALUE ...]

This draws circles and squares of any size and place in portrait and landscape frames, trains the
recipe on them with `data.fit=bucket`, and measures the circles that it draws at each size.
"""

import itertools
import json
import sys
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from flows.pipeline import pipeline
from infra.sheets import SheetRow, contact_sheet
from tasks import load_bundle
from tasks.demo.checker import read_image
from tasks.demo.shapes import COLOURS, caption, coverage

_LONG, _SHORT = 120, 72
_RADII = (16, 26)
_COLOURS = ("red", "green", "blue")
_IMAGES_PER_CAPTION = 400
_SAMPLES_PER_COLOUR = 32


def write_frames(folder: Path) -> None:
    random = Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    scenes = itertools.product(_COLOURS, ("circle", "square"), range(_IMAGES_PER_CAPTION))
    for colour, shape, number in scenes:
        # A third are portraits, so that one bucket is the rarer.
        width, height = (_LONG, _SHORT) if number % 3 else (_SHORT, _LONG)
        radius = random.uniform(*_RADII)
        x, y = (random.uniform(radius + 3, side - radius - 3) for side in (width, height))
        cover = coverage(shape, x, y, radius, _LONG)[:height, :width, None]
        pixels = (cover * COLOURS[colour] + (1 - cover) * 255).round().astype(np.uint8)
        path = folder / f"{colour}-{shape}-{number}.png"
        Image.fromarray(pixels).save(path)
        path.with_suffix(".txt").write_text(caption(colour, shape))


def measure_circles(images: list[Image.Image], colours: list[str]) -> dict[str, object]:
    """Give the share that are circles, their proportions, and how far along the frame they lie."""
    num_right = 0
    aspects = []
    places = []
    for image, colour in zip(images, colours, strict=True):
        side = max(image.size)
        square = Image.new("RGB", (side, side), "white")  # The checker takes squares.
        square.paste(image)
        num_right += read_image(np.asarray(square)).shows(colour, "circle")
        rows, columns = np.nonzero(np.asarray(image).min(-1) < 155)
        if len(rows) > 1:
            aspects.append(columns.std() / rows.std())
            places.append((columns if image.width > image.height else rows).mean() / side)
    return {
        "right": round(num_right / len(images), 3),
        "median_width_over_height": round(float(np.median(aspects)), 3),
        "middle_nine_tenths_along": np.quantile(places, [0.05, 0.95]).round(2).tolist(),
    }


def measure(folder: str, recipe: str, *overrides: str) -> dict[str, object]:
    write_frames(Path(folder, "images"))
    changes = ["data.fit=bucket", f"evaluate.prompts=[{caption('red', 'circle')}]", *overrides]
    result = pipeline(recipe, f"{folder}/images", f"frames-{recipe}", changes, "train_dalle")
    bundle = load_bundle(result["stages"]["train_dalle"]["uri"])
    prompts = [caption(colour, "circle") for colour in _COLOURS]
    colours = [colour for colour in _COLOURS for _ in range(_SAMPLES_PER_COLOUR)]
    figures: dict[str, object] = {}
    rows: list[SheetRow] = []
    for width, height in bundle.sizes:
        images = [
            image
            for seed, prompt in enumerate(prompts)
            for image in bundle.generate(
                prompt, _SAMPLES_PER_COLOUR, seed=seed, width=width, height=height
            )
        ]
        figures[f"{width} by {height}"] = measure_circles(images, colours)
        rows.append((f"{width} by {height}", images[::8]))
    contact_sheet(rows).save(Path(folder, f"{recipe}.png"))
    return figures


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    print(json.dumps(measure(*sys.argv[1:]), indent=1))
