"""Small public datasets by name. They are downloaded once, and nothing in them is unpickled."""

import functools
import gzip
import hashlib
import os
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from infra import storage
from infra.errors import UserError
from infra.storage import fetch
from infra.storage.manifest import file_sha256
from tasks.data.config import DataConfig
from tasks.data.shards.codecs import netpbm_header
from tasks.data.sources.base import Container, Record, Reject, SourceFile
from tasks.data.sources.fields import to_record
from tasks.data.sources.listing import DATASET_PREFIX, DATASET_SUFFIX, Listing

_IMAGES_PER_UNIT = 10_000
_CIFAR_LABELS = (
    *("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
)
_FASHION_LABELS = (
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
_FASHION = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"


class Download(NamedTuple):
    url: str
    sha256: str


DOWNLOADS = {
    "cifar": Download(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "train-images": Download(
        f"{_FASHION}train-images-idx3-ubyte.gz",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    "train-labels": Download(
        f"{_FASHION}train-labels-idx1-ubyte.gz",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    "t10k-images": Download(
        f"{_FASHION}t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    "t10k-labels": Download(
        f"{_FASHION}t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}


def matches(listing: Listing, config: DataConfig) -> bool:
    return any(file.url.startswith(DATASET_PREFIX) for file in listing.files(DATASET_SUFFIX))


def scan(listing: Listing, config: DataConfig) -> Iterator[Container]:
    """Yield a container for every 10,000 images. Nothing is downloaded until one is read."""
    for file in listing.files(DATASET_SUFFIX):
        name, _, test = file.url.removeprefix(DATASET_PREFIX).partition(":")
        if name == "cifar10":
            archive = _download_of("cifar")
            for batch in ["test_batch"] if test else [f"data_batch_{n}" for n in range(1, 6)]:
                unit = SourceFile(f"{name}/{batch}", file.url, None, archive.sha256)
                yield Container(unit, functools.partial(_read_cifar, archive, f"{batch}.bin"))
        else:
            split = "t10k" if test else "train"
            images = _download_of(f"{split}-images")
            labels = _download_of(f"{split}-labels")
            for number in range(1 if test else 6):
                unit = SourceFile(f"{name}/{split}-{number}", file.url, None, images.sha256)
                yield Container(unit, functools.partial(_read_fashion, images, labels, number))


def _download_of(key: str) -> Download:
    """Return where to get a file: from the user's mirror, if there is one."""
    download = DOWNLOADS[key]
    if mirror := os.environ.get("TESSERA_DATASETS_URL"):
        url = f"{storage.absolute(mirror)}/{posixpath.basename(download.url)}"
        return Download(url, download.sha256)
    return download


def _local_copy(download: Download) -> Path:
    """Download a file unless it is cached. Workers call this, so each machine gets a copy."""
    name = posixpath.basename(download.url)
    path = storage.home() / "cache" / "datasets" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    remedy = f"Put {name} in {path.parent}, or set TESSERA_DATASETS_URL to a mirror."
    with FileLock(f"{path}.lock"):
        if path.exists() and _sha256(path, name) == download.sha256:
            return path
        with storage.replacing(path) as temporary:
            try:
                with fetch.open_stream(download.url) as stream, temporary.open("wb") as file:
                    shutil.copyfileobj(stream, file)
            except (FileNotFoundError, fetch.UnreachableError) as error:
                raise UserError(f"Cannot download {download.url}. {remedy}") from error
            if _sha256(temporary, name) != download.sha256:
                raise UserError(f"{download.url} does not match its checksum. {remedy}")
    return path


def _sha256(file: Path, name: str) -> str | None:
    """Return the checksum of the download called `name`, or None if it does not decompress."""
    if not name.endswith("ubyte.gz"):
        return file_sha256(file)
    try:  # Mirrors, Debian among them, compress these files anew, so their content is hashed.
        with gzip.open(file) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None


def _read_cifar(
    archive: Download, batch: str, file: SourceFile, config: DataConfig
) -> Iterator[Record | Reject]:
    """Return the records of one batch file in CIFAR-10's archive."""
    with tarfile.open(_local_copy(archive), "r|gz") as tar:
        stream = tar.extractfile(next(each for each in tar if each.name.endswith(batch)))
        assert stream is not None
        # A row is one byte of label, and then the red, green and blue planes.
        rows = np.frombuffer(stream.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _records(file, images, [_CIFAR_LABELS[each] for each in rows[:, 0]], config)


def _read_fashion(
    images: Download, labels: Download, number: int, file: SourceFile, config: DataConfig
) -> Iterator[Record | Reject]:
    """Return the records of the `number`th 10,000 images of Fashion-MNIST."""

    def read(download: Download, header_bytes: int, row_bytes: int) -> np.ndarray:
        with gzip.open(_local_copy(download)) as stream:
            stream.seek(header_bytes + number * _IMAGES_PER_UNIT * row_bytes)
            return np.frombuffer(stream.read(_IMAGES_PER_UNIT * row_bytes), np.uint8)

    pixels = read(images, header_bytes=16, row_bytes=28 * 28).reshape(-1, 28, 28, 1)
    # A black border makes 28 pixels into 32, which halves evenly, without blurring them.
    pixels = np.pad(pixels, ((0, 0), (2, 2), (2, 2), (0, 0)))
    names = [_FASHION_LABELS[each] for each in read(labels, header_bytes=8, row_bytes=1)]
    return _records(file, pixels, names, config)


def _records(
    file: SourceFile, images: np.ndarray, labels: list[str], config: DataConfig
) -> Iterator[Record | Reject]:
    """Yield records of uint8 [count, height, width, channels], each as an uncompressed file."""
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        image = netpbm_header(pixels.shape) + pixels.tobytes()
        yield to_record(f"{file.name}:{number}", image, {"label": label}, config)
