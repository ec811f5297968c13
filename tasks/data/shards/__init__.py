"""Reading what the shard stage wrote. Training hosts import this, so it needs no Ray or torch.

A tar holds images alone, at the policy's size, and never changes. Which of them are in a split,
and their captions, is in a Parquet index.
"""

import functools
import os
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra.devices.compute import num_local_cores
from infra.images import ImagePolicy
from infra.storage.cache import local_path
from infra.storage.manifest import DamagedError, File, Manifest, store
from tasks.data.shards import codecs
from tasks.data.shards.identity import HASH_DIGITS

KIND = "shards"
CURATED_KIND = "curated"
"""Other indexes into the same tars, which are read in the same way."""
REPORT = "report.html"
DROPPED = "dropped"
"""The further files of curated shards."""
Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
TAR_BLOCK = 512
_SIZE_FIELD = slice(124, 135)
_WORTH_THREADS = 128**2  # Pixels. A smaller image is decoded sooner than handed over.

INDEX_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("origin", pa.string()),
        ("record", pa.int32()),
        ("offset", pa.int64()),
        ("size", pa.int64()),
    ]
)
# Where sources have names, an index also says which one each sample is from.
NAMED_INDEX_SCHEMA = INDEX_SCHEMA.append(pa.field("source", pa.string()))


@dataclass(frozen=True)
class Shard:
    """A tar and an index into it. Both splits may have an index into the same tar."""

    tar: File
    index: File
    num_samples: int
    """Rows in the index."""
    num_records: int
    """Images in the tar, including those that have left the dataset."""
    policy: ImagePolicy
    """How the tar's images were fitted. They all have one shape."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, the width and the channels of every image in the shard."""
        return self.policy.shape


@dataclass(frozen=True)
class ShardSet:
    manifest: Manifest

    @classmethod
    def open(cls, uri: str) -> "ShardSet":
        return cls(Manifest.load(uri, KIND, CURATED_KIND))

    @property
    def policy(self) -> ImagePolicy:
        return ImagePolicy(**self.manifest.settings["policy"])

    @property
    def pixels_digest(self) -> str:
        """Of the images and the split that each is in, whatever their order or names."""
        return self.manifest.inputs["pixels"]

    @property
    def captions_digest(self) -> str:
        """Of the same, with each image's captions."""
        return self.manifest.inputs["captions"]

    def shards(self, split: str) -> list[Shard]:
        files = self.manifest.files
        policy = self.policy
        return [
            Shard(
                files[each["tar"]], files[each["index"]], each["samples"], each["records"], policy
            )
            for each in self.manifest.details["shards"][split]
        ]


class ShardList:
    """Lays out the `files` and `details["shards"]` of a manifest, as `ShardSet` reads them."""

    def __init__(self, uri: str, files: dict[str, File]) -> None:
        self._uri = uri
        self.files = files
        self.shards: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}

    def add(self, split: str, tar: File, index: File | Path, samples: int, records: int) -> None:
        """An index that is not stored yet is stored."""
        name = f"{split}/{len(self.shards[split]):05}"
        names = {"tar": f"{name}.tar", "index": f"{name}.parquet"}
        if not isinstance(index, File):
            index = store(self._uri, names["index"], index)
        self.files |= {names["tar"]: tar, names["index"]: index}
        self.shards[split].append(names | {"samples": samples, "records": records})


def read_index(index: File) -> pa.Table:
    with pq.ParquetFile(local_path(index, verify=True)) as file:
        return file.read(use_threads=False)


def record_numbers(index: pa.Table) -> np.ndarray:
    return _numbers(index["record"])


def images_of(index: pa.Table) -> pa.ChunkedArray:
    """A sample's id is its image's, with a number after it for a second copy."""
    import pyarrow.compute as pc

    return pc.utf8_slice_codeunits(index["id"], 0, HASH_DIGITS)


def read_images(shard: Shard, rows: Sequence[int], policy: ImagePolicy | None = None) -> np.ndarray:
    """Read the images of some rows of the index, as uint8 [len(rows), *shard.shape]."""
    places = _places_in(shard.index)[np.asarray(rows, np.int64)]
    return _read(shard.tar, places.tolist(), policy or shard.policy)


def iter_records(
    tar: File, policy: ImagePolicy, batch_size: int, without: Container[int] = ()
) -> Iterator[np.ndarray]:
    """The images of a tar, in order, as uint8 [up to batch_size, height, width, channels]."""
    places = []
    with local_path(tar, verify=True).open("rb") as stream:
        while any(header := stream.read(TAR_BLOCK)):
            places.append((stream.tell(), size := int(header[_SIZE_FIELD], 8)))
            stream.seek(size + -size % TAR_BLOCK, os.SEEK_CUR)
    places = [place for record, place in enumerate(places) if record not in without]
    for start in range(0, len(places), batch_size):
        yield _read(tar, places[start : start + batch_size], policy)


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Not by `to_numpy`, which would have every trainer import pandas."""
    return np.from_dlpack(column.combine_chunks()).copy()


@functools.lru_cache(maxsize=1024)
def _places_in(index: File) -> np.ndarray:
    table = read_index(index)
    return np.stack([_numbers(table["offset"]), _numbers(table["size"])], 1)


@functools.cache
def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_local_cores(), "decoder")


def _read(tar: File, places: Sequence[Sequence[int]], policy: ImagePolicy) -> np.ndarray:
    """Each place is an offset and a size."""
    height, width, _ = policy.shape
    images = np.empty((len(places), *policy.shape), np.uint8)

    def fill(number: int) -> None:
        offset, size = places[number]
        try:
            images[number] = codecs.decode(os.pread(stream.fileno(), size, offset), policy.shape)
        except (ValueError, OSError):
            problem = f"has no {width}x{height} image at byte {offset}"
            raise DamagedError(tar.url, problem) from None

    is_large = len(places) > 1 and height * width >= _WORTH_THREADS
    with local_path(tar).open("rb", buffering=0) as stream:
        list((_decoders().map if is_large else map)(fill, range(len(places))))
    return images
