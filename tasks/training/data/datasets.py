"""Random access to one split of stored images or tokens, by (shard, row) pairs."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from infra import storage
from infra.storage.cache import local_path, prefetch
from infra.storage.manifest import File, Manifest
from tasks.data.shards import ShardSet, read_images, read_index, record_numbers
from tasks.training.data.shuffle import WINDOW_SHARDS, spread


class Dataset:
    shard_sizes: list[int]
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

    def spread(self, count: int) -> np.ndarray:
        samples = spread(self.shard_sizes, count)
        self.prefetch(np.unique(samples[:, 0]).tolist())
        return samples


class ImageDataset(Dataset):
    def __init__(self, shards: ShardSet, split: str) -> None:
        self._shards, self._policy = shards.shards(split), shards.policy
        self.shard_sizes = [shard.num_samples for shard in self._shards]

    def files(self, shard: int) -> list[File]:
        return [self._shards[shard].index, self._shards[shard].tar]

    def __getitem__(self, samples: np.ndarray) -> np.ndarray:
        """uint8 [samples, height, width, channels]."""
        pixels = np.empty((len(samples), *self._policy.shape), np.uint8)
        for shard in np.unique(samples[:, 0]).tolist():
            here = samples[:, 0] == shard
            pixels[here] = read_images(self._shards[shard], samples[here, 1].tolist(), self._policy)
        return pixels


class TokenDataset(Dataset):
    reads_pixels = False
    """Whether the images are to be fetched ahead too."""

    def __init__(self, tokens: Manifest, split: str, root: str, mirrored: bool = False) -> None:
        self._files, self._split, self._is_mirrored = tokens.files, split, mirrored
        self.mirror = None
        """The same samples mirrored, if they have been encoded so."""
        if not mirrored and f"{split}/00000.mirrored.npy" in tokens.files:
            self.mirror = TokenDataset(tokens, split, root, mirrored=True)
        self._shards_uri = storage.join(root, tokens.details["sources"]["shards"])
        self.shard_sizes = tokens.details["shard_sizes"][split]
        self._open = functools.lru_cache(maxsize=2 * WINDOW_SHARDS)(self._read)

    def files(self, shard: int) -> list[File]:
        names = [f"{self._split}/{shard:05}.{each}" for each in ("parquet", "npy", "mirrored.npy")]
        files = [self._files[name] for name in names if name in self._files]
        return files + self._images.files(shard) if self.reads_pixels else files

    def __getitem__(self, samples: np.ndarray) -> list[tuple[np.ndarray, list[str]]]:
        """The codes [cells] and the captions of each sample."""
        found = []
        for shard, row in samples.tolist():
            codes, records, captions = self._open(shard)
            found.append((codes[records[row]].reshape(-1), captions[row].as_py()))
        return found

    def codes(self, shard: int) -> np.ndarray:
        """[samples, rows, columns] for a whole shard."""
        codes, records, _ = self._open(shard)
        return codes[records]

    def pixels(self, sample: np.ndarray) -> np.ndarray:
        """The image that a sample's codes stand for."""
        image = self._images[sample[None]][0]
        return image[:, ::-1].copy() if self._is_mirrored else image

    @functools.cached_property
    def _images(self) -> ImageDataset:
        # The tokens' own shards: the same data in another order have the same tokens.
        return ImageDataset(ShardSet.open(self._shards_uri), self._split)

    def _read(self, shard: int) -> tuple[np.ndarray, np.ndarray, pa.ChunkedArray]:
        name = f"{self._split}/{shard:05}"
        index = read_index(self._files[f"{name}.parquet"])
        # Read whole, since a mapped file would hold one of few descriptors; it is a few MB.
        file = self._files[f"{name}{'.mirrored' * self._is_mirrored}.npy"]
        codes = np.load(local_path(file, verify=True), allow_pickle=False)
        return codes, record_numbers(index), index["captions"]
