"""The demo's last step: draw every colour and shape, check the images, and put some on a sheet."""

from pathlib import Path
from typing import Any

import numpy as np

from tasks.demo import shapes
from tasks.demo.checker import read_image
from tasks.inference.gallery import Gallery
from tasks.inference.loading import load_bundle

# Each group's pairs of a colour and a shape, how many images to draw of each, and the note after
# their prompt. The held-out pairs come first, since a sheet has room for only so many.
_GROUPS = {
    "held_out": (shapes.HELD_OUT, 60, " (never seen in training)"),
    "trained": (shapes.FREE_TRAINED, 6, ""),
}
_SHOWN_PER_PAIR = 4


def show(model: str, folder: Path) -> dict[str, Any]:
    """Return the share of correct images in each group, and the path of a sheet in `folder`."""
    bundle = load_bundle(model)
    gallery = Gallery(folder.absolute(), model)
    correct = {}
    for group, (pairs, count, note) in _GROUPS.items():
        verdicts = []
        for seed, pair in enumerate(
            pairs
        ):  # With one seed, every pair would lie in the same places.
            prompt = shapes.caption(*pair)
            images = bundle.generate(prompt, count, seed=seed)
            verdicts += [
                read_image(np.asarray(each.convert("RGB"))).shows(*pair) for each in images
            ]
            gallery.show(prompt + note, images[:_SHOWN_PER_PAIR])
        correct[group] = float(np.mean(verdicts))
    return {"correct": correct, "sheet": str(gallery.write_sheet())}
