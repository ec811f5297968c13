"""A model with every task, as format 1 stored it, and two images."""

import shutil
from pathlib import Path

import pytest

from infra import storage

_ARCHIVE = Path(__file__).parents[1] / "stored" / "format-1-home.tar.xz"
# An image's URL is in a key, so these have the same one on every machine.
IMAGE = "memory://batches/0.png"
MASK = "memory://batches/1.jpg"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(_ARCHIVE, folder, filter="data")
    for url in (IMAGE, MASK):
        storage.write_bytes(url, (folder / "images" / Path(url).name).read_bytes())
    (description,) = folder.glob("home/**/data/bundle/transformer.json")
    return str(description.parent)
