"""Random access to one split of stored images or tokens, by (shard, row) pairs."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from infra import storage
from infra.images import Shape
from infra.storage.cache import local_path, prefetch
from infra.storage.manifest import File, Manifest
from models.io.migrations import upgrade_latents
from models.latents import LatentSpec
from tasks.data.dedup.stored import StoredImages, read_thumbnails
from tasks.data.shards import ShardSet, read_images, read_index, record_numbers
from tasks.training.data.shuffle import WINDOW_SHARDS, spread


class Dataset:
    """The samples of one split. A sample is named by its shard and its row there."""

    shard_sizes: list[int]
    shard_buckets: list[Shape | None]
    """The shape of each shard's images, or None if the dataset has only one."""
    _prefetched: Sequence[int] = ()

    def files(self, shard: int) -> list[File]:
        raise NotImplementedError

    def prefetch(self, shards: Sequence[int]) -> None:
        """Start to download shards that will soon be read. Asking again costs nothing."""
        if shards != self._prefetched:
            self._prefetched = shards
            prefetch(file for shard in shards for file in self.files(shard))

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    def buckets(self) -> list[Shape]:
        """List the buckets that hold samples, the fullest first."""
        counts: Counter[Shape] = Counter()
        for bucket, size in zip(self.shard_buckets, self.shard_sizes, strict=True):
            if bucket:
                counts[bucket] += size
        return sorted(counts, key=lambda bucket: (-counts[bucket], bucket))

    def buckets_of(self, samples: np.ndarray) -> list[Shape | None]:
        return [self.shard_buckets[shard] for shard in samples[:, 0]]

    def spread(self, count: int) -> np.ndarray:
        """Choose up to `count` samples from across the shards, and start to download them."""
        samples = spread(self.shard_sizes, count)
        self.prefetch(np.unique(samples[:, 0]).tolist())
        return samples


class ImageDataset(Dataset):
    def __init__(self, shards: ShardSet, split: str) -> None:
        self._shards = shards.shards(split)
        self.shard_sizes = [shard.num_samples for shard in self._shards]
        self.shard_buckets = [shard.bucket for shard in self._shards]
        self._originals = functools.lru_cache(2 * WINDOW_SHARDS)(self._read_originals)

    def files(self, shard: int) -> list[File]:
        return [self._shards[shard].index, self._shards[shard].tar]

    def __getitem__(self, samples: np.ndarray) -> np.ndarray:
        """Read uint8 [samples, height, width, channels] pixels. The samples share a bucket."""
        pixels = np.empty((len(samples), *self._shards[samples[0, 0]].shape), np.uint8)
        for shard in np.unique(samples[:, 0]).tolist():
            here = samples[:, 0] == shard
            pixels[here] = read_images(self._shards[shard], samples[here, 1].tolist())
        return pixels

    def original_size(self, sample: np.ndarray) -> Shape | None:
        """Return the height and the width that a sample's image was decoded at, if that is known.

        A large JPEG is decoded at a fraction of its size, but never below the model's.
        """
        shard, row = sample.tolist()
        width, height, _ = self._originals(shard)[row].tolist()
        return (height, width) if width else None

    def _read_originals(self, number: int) -> np.ndarray:
        shard = self._shards[number]
        records = record_numbers(read_index(shard.index))
        return read_thumbnails(StoredImages(shard.tar, shard.policy, records)).originals


class _OpenShard(NamedTuple):
    file: File
    """The latents of every image in the shard's tar."""
    start: int
    """The byte of that file at which they begin."""
    record_type: np.dtype
    """The type and the shape of one image's latents."""
    records: np.ndarray
    """The place in the tar of each sample."""
    captions: pa.ChunkedArray
    ids: pa.ChunkedArray


class TokenDataset(Dataset):
    """The latents that the encode stage stored, with their captions."""

    reads_pixels = False
    """Whether the images are to be fetched ahead too."""

    def __init__(
        self, tokens: Manifest, split: str, latents: LatentSpec, mirrored: bool = False
    ) -> None:
        self._latents = latents
        self._files = tokens.files
        self._split = split
        self._is_mirrored = mirrored
        self.mirror = None
        """The same samples mirrored, if they have been encoded so."""
        if not mirrored and f"{split}/00000.mirrored.npy" in tokens.files:
            self.mirror = TokenDataset(tokens, split, latents, mirrored=True)
        # A champion's tokens may lie under another storage root than the job's.
        self._shards_uri = storage.join(tokens.uri, "../..", tokens.details["sources"]["shards"])
        self.shard_sizes = tokens.details["shard_sizes"][split]
        self.shard_buckets = [None] * len(self.shard_sizes)
        if buckets := tokens.details.get("buckets"):
            self.shard_buckets = [(height, width) for height, width in buckets[split]]
        self._open = functools.lru_cache(maxsize=2 * WINDOW_SHARDS)(self._read)

    def files(self, shard: int) -> list[File]:
        names = [f"{self._split}/{shard:05}.{each}" for each in ("parquet", "npy", "mirrored.npy")]
        files = [self._files[name] for name in names if name in self._files]
        return files + self._images.files(shard) if self.reads_pixels else files

    def __getitem__(self, samples: np.ndarray) -> list[tuple[np.ndarray, list[str]]]:
        """Return each sample's latents and captions. `samples` is [count, 2]: shard and row."""
        found = []
        for number, row in samples.tolist():
            shard = self._open(number)
            # Latents stay on disk, since a window of shards may hold gigabytes of them.
            offset = shard.start + int(shard.records[row]) * shard.record_type.itemsize
            stored = np.fromfile(local_path(shard.file), shard.record_type, 1, offset=offset)
            found.append((upgrade_latents(stored, self._latents)[0], shard.captions[row].as_py()))
        return found

    def latents(self, shard: int) -> np.ndarray:
        """Return the latents of every sample in a shard."""
        opened = self._open(shard)
        stored = np.load(local_path(opened.file), mmap_mode="r")[opened.records]
        return upgrade_latents(stored, self._latents)

    def distinct_rows(self, shard: int) -> np.ndarray:
        """Return one row of a shard for each of its images."""
        return np.sort(np.unique(self._open(shard).records, return_index=True)[1])

    def id_of(self, sample: np.ndarray) -> str:
        shard, row = sample.tolist()
        return self._open(shard).ids[row].as_py()

    def pixels(self, sample: np.ndarray) -> np.ndarray:
        """Read the image that a sample's latents stand for."""
        image = self._images[sample[None]][0]
        return image[:, ::-1].copy() if self._is_mirrored else image

    def original_size(self, sample: np.ndarray) -> Shape | None:
        return self._images.original_size(sample)

    @functools.cached_property
    def _images(self) -> ImageDataset:
        # The tokens' own shards: the same data in another order have the same tokens.
        return ImageDataset(ShardSet.open(self._shards_uri), self._split)

    def _read(self, shard: int) -> _OpenShard:
        name = f"{self._split}/{shard:05}"
        index = read_index(self._files[f"{name}.parquet"])
        file = self._files[f"{name}.mirrored.npy" if self._is_mirrored else f"{name}.npy"]
        # The map is not kept, since each would hold one of few file descriptors.
        array = np.load(local_path(file, verify=True), mmap_mode="r")
        record_type = np.dtype((array.dtype, array.shape[1:]))
        records = record_numbers(index)
        return _OpenShard(file, array.offset, record_type, records, index["captions"], index["id"])
