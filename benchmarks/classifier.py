"""A small judge for datasets whose captions name classes. It shares nothing with the models."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from infra.images import ImagePolicy
from tasks.data.config import DataConfig
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import SPLITS, ShardSet, read_images, read_index

_BATCH_SIZE = 128
_EPOCHS = 3


def read_labelled(
    source: str, policy: ImagePolicy, root: str, splits: Sequence[str] = SPLITS
) -> tuple[Tensor, list[str]]:
    """Read a source's images as uint8 [count, side, side, channels], and their captions."""
    config = DataConfig(source, image_size=policy.size, channels=3 if policy.channels == 3 else 1)
    shards = ShardSet(shard_dataset(config, root)[0])
    parts = [shard for split in splits for shard in shards.shards(split)]
    images = [read_images(shard, range(shard.num_samples)) for shard in parts]
    captions = [row[0] for s in parts for row in read_index(s.index)["captions"].to_pylist()]
    return torch.from_numpy(np.concatenate(images)), captions


class Classifier:
    def __init__(self, images: Tensor, captions: list[str]) -> None:
        torch.manual_seed(0)
        self.classes = sorted(set(captions))
        labels = torch.tensor([self.classes.index(caption) for caption in captions])
        widths = [images.shape[-1], 24, 48, 96]
        layers: list[nn.Module] = []
        for thin, wide in itertools.pairwise(widths):
            layers += [nn.Conv2d(thin, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU()]
        layers += [
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(16 * widths[-1], 128),
            nn.ReLU(),
        ]
        self._features = nn.Sequential(*layers)
        self._head = nn.Linear(128, len(self.classes))
        network = nn.Sequential(self._features, self._head)
        batches = [
            b for _ in range(_EPOCHS) for b in torch.randperm(len(labels)).split(_BATCH_SIZE)
        ]
        optimizer = torch.optim.AdamW(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, len(batches))
        for batch in batches:
            F.cross_entropy(network(_scaled(images[batch])), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        network.eval().requires_grad_(False)

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([self._features(_scaled(part)) for part in images.split(_BATCH_SIZE)])

    def agreement(self, images: Tensor, captions: list[str]) -> float:
        found = [self.classes[n] for n in self._head(self.features(images)).argmax(1).tolist()]
        return share_equal(found, captions)


def share_equal(first: list[str], second: list[str]) -> float:
    return float(np.mean([a == b for a, b in zip(first, second, strict=True)]))


def _scaled(images: Tensor) -> Tensor:
    return images.movedim(-1, 1).float() / 255
