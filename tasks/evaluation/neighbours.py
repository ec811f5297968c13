"""The training image that is most like each of some others, which shows up copying.

Images are compared by the vectors of their latents. The generator can have memorised nothing
else, and the tokens are a few hundred times less to read than the pixels.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from models.interfaces import Autoencoder
from tasks.training.data.datasets import TokenDataset

_MAX_SHARDS = 128
_VALUES_AT_ONCE = 2**24
_COPY_RATIO = 1 / 3
"""A copy is this much nearer to one training image than to any other."""


class Neighbours(NamedTuple):
    images: np.ndarray
    """The nearest training image to each image."""
    are_copies: np.ndarray
    """Whether each image is a copy of that one."""
    num_searched: int


@torch.no_grad()
def nearest(images: np.ndarray, train: TokenDataset, vae: Autoencoder) -> Neighbours:
    """Find each image's nearest training image. With buckets, the images' own is searched."""
    device = next(vae.parameters(), torch.empty(0)).device
    batches = torch.from_numpy(images).split(8)
    latents = torch.cat([vae.encode(each.to(device)).cpu() for each in batches])
    vae.cpu()  # The stored latents are compared on the host, by the vectors of any codebook.
    cells = vae.vectors(latents.numpy()).flatten(1, 2)  # [images, cells, channels]
    queries = cells.flatten(1)
    two_least = torch.full([len(queries), 2], torch.inf)
    places = torch.zeros(len(queries), 2).long()
    shards = [n for n, each in enumerate(train.shard_buckets) if each in (None, images.shape[1:3])]
    shards = shards[:: math.ceil(len(shards) / _MAX_SHARDS)]
    step = max(1, _VALUES_AT_ONCE // queries.shape[1])
    for shard in shards:
        stored = train.latents(shard)
        # A source with a weight has an image in several rows, and that is not another image.
        rows = torch.from_numpy(train.distinct_rows(shard))
        for some in rows.split(step):
            distances = torch.cdist(queries, vae.vectors(stored[some.numpy()]).flatten(1))
            least, columns = distances.min(1)
            closer = least < two_least[:, 0]
            places[closer, 0] = shard
            places[closer, 1] = some[columns[closer]]
            two_least = torch.cat([two_least, distances], 1).topk(2, largest=False).values

    # Among few images, the second may be far only for its background's colour. An unrelated image
    # with the same mean colour and contrast would lie at this distance.
    unrelated = math.sqrt(2) * (cells - cells.mean(1, keepdim=True)).flatten(1).norm(dim=1)
    are_copies = two_least[:, 0] < _COPY_RATIO * torch.minimum(two_least[:, 1], unrelated)
    found = np.stack([train.pixels(place) for place in places.numpy()])
    return Neighbours(found, are_copies.numpy(), sum(train.shard_sizes[each] for each in shards))


def median_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the median RMS difference, out of 255, between pairs of images."""
    return float(np.median(np.sqrt(np.square(first.astype(float) - second).mean((1, 2, 3)))))
