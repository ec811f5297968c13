"""Shards, which are what the shard stage writes and what every later stage reads.

A shard is a tar and a Parquet index. The tar holds images of one shape and nothing else, and never
changes. The index says which of those images are in a split, and gives their captions.

This module reads them. Training hosts import it, so it needs neither Ray nor torch.
"""

import functools
import hashlib
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra.devices.compute import num_local_cores
from infra.images import ImagePolicy, Shape
from infra.storage.cache import local_path
from infra.storage.manifest import DamagedError, File, Manifest, store
from tasks.data.shards import codecs

KIND = "shards"
# Curation writes other indexes into the same tars, with a report and a table of what it dropped.
CURATED_KIND = "curated"
REPORT = "report.html"
DROPPED = "dropped"

Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
HASH_DIGITS = 24
TAR_BLOCK = 512
_SIZE_FIELD = slice(124, 135)  # Where a tar's header has its member's size, in octal.
_PIXELS_WORTH_THREADS = 128**2  # A smaller image is decoded sooner than it is handed to a thread.

INDEX_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "captions": pa.list_(pa.string()),
        "origin": pa.string(),  # The file, or the place in a container, that the image came from.
        "record": pa.int32(),  # The image's number in the tar.
        "offset": pa.int64(),  # Where its bytes lie in the tar.
        "size": pa.int64(),
    }
)
# Where sources have names, an index also says which one each sample is from.
NAMED_INDEX_SCHEMA = INDEX_SCHEMA.append(pa.field("source", pa.string()))


@dataclass(frozen=True)
class Shard:
    """A tar and an index into it. Both splits may have an index into the same tar."""

    tar: File
    index: File
    num_samples: int
    """The number of rows in the index."""
    num_records: int
    """The number of images in the tar, including those that have left the dataset."""
    policy: ImagePolicy
    """How the tar's images were fitted. They all have one shape."""
    bucket: Shape | None = None
    """That shape, in a dataset that has several."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, the width and the channels of every image in the shard."""
        return self.policy.shape


@dataclass(frozen=True)
class ShardSet:
    """The shards of a dataset, as the shard stage or curation left them."""

    manifest: Manifest

    @classmethod
    def open(cls, uri: str) -> "ShardSet":
        return cls(Manifest.load(uri, KIND, CURATED_KIND))

    @property
    def policy(self) -> ImagePolicy:
        return ImagePolicy(**self.manifest.settings["policy"])

    @property
    def pixels_digest(self) -> str:
        """A digest of the images and the split that each is in, whatever their order or names."""
        return self.manifest.inputs["pixels"]

    @property
    def captions_digest(self) -> str:
        """A digest of the images, their splits and their captions."""
        return self.manifest.inputs["captions"]

    def shards(self, *splits: str) -> list[Shard]:
        """List the shards of these splits, in the order in which their tars were written."""
        files = self.manifest.files
        policy = self.policy
        shards = []
        for split in splits:
            for each in self.manifest.details["shards"][split]:
                tar = files[each["tar"]]
                index = files[each["index"]]
                bucket = bucket_in(each)
                counts = each["samples"], each["records"]
                shards.append(Shard(tar, index, *counts, policy.at(bucket), bucket))
        return shards


class ShardList:
    """Lays out the `files` and `details["shards"]` of a manifest, as `ShardSet` reads them."""

    def __init__(self, uri: str, files: dict[str, File]) -> None:
        self._uri = uri
        self.files = files
        self.shards: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS}

    def add(
        self,
        split: str,
        tar: File,
        index: File | Path,
        samples: int,
        records: int,
        bucket: Shape | None = None,
    ) -> None:
        """Append a shard to a split. An index that is still a local file is stored first."""
        name = f"{split}/{len(self.shards[split]):05}"
        names = {"tar": f"{name}.tar", "index": f"{name}.parquet"}
        if not isinstance(index, File):
            index = store(self._uri, names["index"], index)
        self.files |= {names["tar"]: tar, names["index"]: index}
        counts = {"samples": samples, "records": records}
        self.shards[split].append(names | counts | bucket_as_json(bucket))


def bucket_as_json(bucket: Shape | None) -> dict[str, Any]:
    """Return what a manifest's entry for a tar says of its bucket, which is nothing without one."""
    return {"bucket": list(bucket)} if bucket else {}


def bucket_in(entry: Mapping[str, Any]) -> Shape | None:
    return tuple(entry["bucket"]) if "bucket" in entry else None


def short_hash(*pieces: bytes) -> str:
    """Hash some bytes to the digits that name an image, or the content of a file."""
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    return hasher.hexdigest()[:HASH_DIGITS]


def read_index(index: File) -> pa.Table:
    with pq.ParquetFile(local_path(index, verify=True)) as file:
        return file.read(use_threads=False)


def record_numbers(index: pa.Table) -> np.ndarray:
    """Give each sample of an index the number of its image in the tar."""
    return _to_numpy(index["record"])


def images_of(index: pa.Table) -> pa.ChunkedArray:
    """Give each sample of an index its image's id.

    A sample has the id of its image, with a number after it if it is a further copy.
    """
    import pyarrow.compute as pc  # It is slow to import, and trainers have no use for it.

    return pc.utf8_slice_codeunits(index["id"], 0, HASH_DIGITS)


def read_images(shard: Shard, rows: Sequence[int]) -> np.ndarray:
    """Read the images of some rows of the index, as uint8 [len(rows), *shard.shape]."""
    spans = _byte_spans(shard.index)[np.asarray(rows, np.int64)]
    return _read(shard.tar, spans.tolist(), shard.policy)


def iter_records(
    tar: File, policy: ImagePolicy, batch_size: int, without: Container[int] = ()
) -> Iterator[np.ndarray]:
    """Yield the images of a tar in order, as uint8 [up to batch_size, height, width, channels].

    The records whose numbers are in `without` are passed over.
    """
    spans = []
    with local_path(tar, verify=True).open("rb") as stream:
        while any(header := stream.read(TAR_BLOCK)):  # A block of zeros ends the tar.
            size = int(header[_SIZE_FIELD], 8)
            spans.append((stream.tell(), size))
            padding = -size % TAR_BLOCK
            stream.seek(size + padding, os.SEEK_CUR)
    wanted = [span for record, span in enumerate(spans) if record not in without]
    for start in range(0, len(wanted), batch_size):
        yield _read(tar, wanted[start : start + batch_size], policy)


def _to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    # Arrow's own `to_numpy` would have every trainer import pandas.
    return np.from_dlpack(column.combine_chunks()).copy()


@functools.lru_cache(maxsize=1024)
def _byte_spans(index: File) -> np.ndarray:
    """Give the offset and the size of each sample's image, as [samples, 2]."""
    table = read_index(index)
    return np.stack([_to_numpy(table["offset"]), _to_numpy(table["size"])], axis=1)


@functools.cache
def _decoder_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_local_cores(), "decoder")


def _read(tar: File, spans: Sequence[Sequence[int]], policy: ImagePolicy) -> np.ndarray:
    """Decode the images that lie in a tar at these spans, each an offset and a size."""
    height, width, _ = policy.shape
    images = np.empty((len(spans), *policy.shape), np.uint8)

    def fill(number: int) -> None:
        offset, size = spans[number]
        try:
            images[number] = codecs.decode(os.pread(stream.fileno(), size, offset), policy.shape)
        except (ValueError, OSError):
            problem = f"has no {width}x{height} image at byte {offset}"
            raise DamagedError(tar.url, problem) from None

    use_threads = len(spans) > 1 and height * width >= _PIXELS_WORTH_THREADS
    mapper = _decoder_threads().map if use_threads else map
    with local_path(tar).open("rb", buffering=0) as stream:
        list(mapper(fill, range(len(spans))))
    return images
