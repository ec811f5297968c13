"""Arrays as the files of an output. Nothing is pickled."""

import io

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
