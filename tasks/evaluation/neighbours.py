"""The training image that is most like each of some others, which shows up copying.

Images are compared by the vectors of their codes. The transformer can have memorised nothing
else, and the tokens are a few hundred times less to read than the pixels.
"""

import numpy as np
import torch

from models.interfaces import ImageTokenizer
from tasks.training.data.datasets import TokenDataset

_MAX_SHARDS = 128
_VALUES_AT_ONCE = 2**24


@torch.no_grad()
def nearest(images: np.ndarray, train: TokenDataset, vae: ImageTokenizer) -> tuple[np.ndarray, int]:
    """Those training images, and how many were looked through. `vae` is on the CPU."""
    table = vae.code_vectors()
    codes = torch.cat([vae.encode(each) for each in torch.from_numpy(images).split(8)])
    queries = table[codes].flatten(1)
    least, places = torch.full([len(queries)], torch.inf), torch.zeros(len(queries), 2).long()
    shards = range(0, len(train.shard_sizes), -(-len(train.shard_sizes) // _MAX_SHARDS))
    step = max(1, _VALUES_AT_ONCE // queries.shape[1])
    for shard in shards:
        stored = torch.from_numpy(train.codes(shard).astype(np.int64))
        for start in range(0, len(stored), step):
            others = table[stored[start : start + step]].flatten(1)
            distances, rows = torch.cdist(queries, others).min(1)
            closer = distances < least
            least[closer], places[closer, 0] = distances[closer], shard
            places[closer, 1] = start + rows[closer]
    found = np.stack([train.pixels(place) for place in places.numpy()])
    return found, sum(train.shard_sizes[shard] for shard in shards)


def median_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Of the RMS difference, out of 255, between each pair of images."""
    return float(np.median(np.sqrt(np.square(first.astype(float) - second).mean((1, 2, 3)))))
