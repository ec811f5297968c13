"""The training image that is most like each of some others, which shows up copying.

Images are compared by the vectors of their latents. The generator can have memorised nothing
else, and the tokens are a few hundred times less to read than the pixels.
"""

import math

import numpy as np
import torch

from models.interfaces import Autoencoder
from tasks.training.data.datasets import TokenDataset

_MAX_SHARDS = 128
_VALUES_AT_ONCE = 2**24


@torch.no_grad()
def nearest(images: np.ndarray, train: TokenDataset, vae: Autoencoder) -> tuple[np.ndarray, int]:
    """Return each image's nearest training image, and how many were searched.

    With buckets, the images' own is searched.
    """
    device = next(vae.parameters(), torch.empty(0)).device
    batches = torch.from_numpy(images).split(8)
    latents = torch.cat([vae.encode(each.to(device)).cpu() for each in batches])
    vae.cpu()  # The stored latents are compared on the host, by the vectors of any codebook.
    queries = vae.vectors(latents.numpy()).flatten(1)
    least = torch.full([len(queries)], torch.inf)
    places = torch.zeros(len(queries), 2).long()
    shards = [n for n, each in enumerate(train.shard_buckets) if each in (None, images.shape[1:3])]
    shards = shards[:: math.ceil(len(shards) / _MAX_SHARDS)]
    step = max(1, _VALUES_AT_ONCE // queries.shape[1])
    for shard in shards:
        stored = train.latents(shard)
        for start in range(0, len(stored), step):
            others = vae.vectors(stored[start : start + step]).flatten(1)
            distances, rows = torch.cdist(queries, others).min(1)
            closer = distances < least
            least[closer] = distances[closer]
            places[closer, 0] = shard
            places[closer, 1] = start + rows[closer]
    found = np.stack([train.pixels(place) for place in places.numpy()])
    return found, sum(train.shard_sizes[shard] for shard in shards)


def median_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median RMS difference, out of 255, between pairs of images."""
    return float(np.median(np.sqrt(np.square(first.astype(float) - second).mean((1, 2, 3)))))
