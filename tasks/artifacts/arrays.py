"""Arrays as the files of an output. Nothing is pickled."""

import io
import itertools
import math
from collections.abc import Iterable

import numpy as np

from infra.storage.cache import local_path
from infra.storage.manifest import Manifest


def to_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def load_array(output: Manifest, name: str) -> np.ndarray:
    """Map the file `NAME.npy`, which may hold more images than fit in memory."""
    return np.load(local_path(output.files[f"{name}.npy"], verify=True), mmap_mode="r")


def images_to_npy(images: Iterable[np.ndarray]) -> bytes:
    """Store uint8 images of any shapes. Each run of one shape is an array, one after another."""
    runs = itertools.groupby(images, np.shape)
    return b"".join(to_npy(np.ascontiguousarray(list(run))) for _, run in runs)


def load_images(output: Manifest, name: str) -> list[np.ndarray]:
    """Map the images that `images_to_npy` stored in the file `NAME.npy`."""
    path = local_path(output.files[f"{name}.npy"], verify=True)
    content = np.memmap(path, np.uint8, "r")
    images: list[np.ndarray] = []
    with path.open("rb") as file:
        while file.tell() < len(content):
            np.lib.format.read_magic(file)
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
            start = file.tell()
            images.extend(content[start : file.seek(start + math.prod(shape))].reshape(shape))
    return images
