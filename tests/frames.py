"""Captioned images of several shapes."""

import numpy as np
from PIL import Image

LANDSCAPE, PORTRAIT, SQUARE = (100, 60), (60, 100), (64, 64)


def frame(number, size):
    """Smooth blobs of colour, of this width and height, that look like no other number's."""
    coarse = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_frames(folder, sizes=(LANDSCAPE,) * 30 + (PORTRAIT,) * 18 + (SQUARE,) * 4, first=0):
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(sizes, first):
        frame(number, size).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"a {['red', 'blue', 'green'][number % 3]} circle")
    return folder
