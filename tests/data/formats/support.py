"""Small images and tars, and streams that behave like sockets."""

import io
import tarfile

import numpy as np
from hypothesis import settings
from PIL import Image

from tasks.data.formats.common import Example

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def pixels(number, size=(8, 8)):
    return np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)


def encode(array, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, format, **options)
    return file.getvalue()


def png(number):
    return encode(pixels(number))


def examples(count):
    """Every third has two captions."""
    return [
        Example(f"{n:03}", png(n), (f"image {n}, café 猫", f"also {n}")[: 2 if n % 3 == 0 else 1])
        for n in range(count)
    ]


def tar_bytes(files, mode="w", format=tarfile.PAX_FORMAT):
    """A tar of (name, content) pairs. A `TarInfo` is added as it is."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as archive:
        for file in files:
            if isinstance(file, tarfile.TarInfo):
                archive.addfile(file)
                continue
            name, data = file
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class Trickle:
    """Cannot seek, gives few bytes at a time, and at its end may fail like a dropped connection."""

    def __init__(self, data, step=700, error=None):
        self._file = io.BytesIO(data)
        self._step = step
        self._error = error
        self.largest_request = 0

    def read(self, size):
        self.largest_request = max(self.largest_request, size)
        data = self._file.read(min(size, self._step))
        if not data and self._error:
            raise self._error
        return data

    def tell(self):
        return self._file.tell()
