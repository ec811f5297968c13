import json

import pytest
from PIL import Image

from tasks.demo import shapes


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A small captioned dataset. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("pictures")
    with (folder / "captions.jsonl").open("w") as captions:
        for number, pair in enumerate(shapes.TRAINED * 2):
            pixels = shapes.draw(*pair, 16 + number % 17, 24, 12)
            Image.fromarray(pixels).save(folder / f"{number}.png")
            row = {"image_path": f"{number}.png", "caption": shapes.caption(*pair)}
            print(json.dumps(row), file=captions)
    return folder
