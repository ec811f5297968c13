"""What a `diffusers` U-Net learns by flow matching in a set time, judged as our models are.

    python -m benchmarks.peer_quality SECONDS TRAIN_SOURCE TEST_SOURCE

It has our precision and our tuning of the process, folds 2 x 2 pixels into channels as our `flow`
does, and is given each caption as a class.
"""

import json
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.classifier import Classifier, read_labelled
from benchmarks.reference import COUNT, Reference
from infra import storage
from infra.devices.backends import Backend
from infra.images import ImagePolicy
from infra.runtime.memory import tune_for_compute
from models.io.published import import_library

_BATCH_SIZE = 32
_LR = 2e-3
_CAPTION_DROPOUT = 0.1
_STEPS = 16
_GUIDANCES = (2, 3)


class Peer:
    def __init__(self, num_classes: int) -> None:
        torch.manual_seed(0)
        tune_for_compute()
        self._backend = Backend.on("cpu", "fast")
        self._no_class = num_classes
        self._unet = import_library("diffusers").UNet2DModel(
            in_channels=12,
            out_channels=12,
            block_out_channels=(32, 64, 96),
            down_block_types=["DownBlock2D"] * 3,
            up_block_types=["UpBlock2D"] * 3,
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=32,
            resnet_time_scale_shift="scale_shift",
            num_class_embeds=num_classes + 1,
        )
        self._unet.to(memory_format=torch.channels_last)

    def _velocity(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        with self._backend.autocast():
            folded = F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)
            return F.pixel_shuffle(self._unet(folded, 1000 * sigma, labels).sample.float(), 2)

    def train(self, images: Tensor, labels: Tensor, seconds: float) -> int:
        """Train for that long, and return the number of steps."""
        optimizer = torch.optim.AdamW(self._unet.parameters(), betas=(0.9, 0.95), fused=True)
        started = time.monotonic()
        steps = 0
        while (done := (time.monotonic() - started) / seconds) < 1:
            optimizer.param_groups[0]["lr"] = _LR * min(25 * done + 0.01, 1, (1 - done) / 0.4)
            rows = torch.randint(len(images), [_BATCH_SIZE])
            clean = images[rows].movedim(-1, 1) / 127.5 - 1
            sigma = torch.randn(len(rows)).sigmoid()
            given = labels[rows].where(torch.rand(len(rows)) > _CAPTION_DROPOUT, self._no_class)
            noise = torch.randn_like(clean)
            found = self._velocity(clean.lerp(noise, sigma[:, None, None, None]), sigma, given)
            F.mse_loss(found, noise - clean).backward()
            torch.nn.utils.clip_grad_norm_(self._unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        return steps

    @torch.no_grad()
    def draw(self, labels: Tensor, guidance: float) -> Tensor:
        x = torch.randn(len(labels), 3, 32, 32)
        both = torch.cat([labels, torch.full_like(labels, self._no_class)])
        for sigma in torch.linspace(1, 0, _STEPS + 1)[:-1]:
            found = self._velocity(x.repeat(2, 1, 1, 1), sigma.expand(len(both)), both)
            wanted, without = found.chunk(2)
            x = x - without.lerp(wanted, guidance) / _STEPS
        return ((x.clamp(-1, 1) + 1) * 127.5).round().byte().movedim(1, -1)


def measure(seconds: str, *sources: str) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    (train, captions), (test, _) = (read_labelled(s, ImagePolicy(32), root) for s in sources)
    judge = Classifier(train, captions)
    peer = Peer(len(judge.classes))
    reference = Reference(test, judge)
    labels = torch.tensor([*map(judge.classes.index, captions)])
    results: dict[str, Any] = {"steps": peer.train(train, labels, float(seconds))}
    asked = torch.arange(COUNT) % len(judge.classes)
    for guidance in _GUIDANCES:
        drawn = torch.cat([peer.draw(each, guidance) for each in asked.split(50)])
        agreement = judge.agreement(drawn, [judge.classes[each] for each in asked])
        results[f"guidance={guidance}"] = {"agreement": agreement} | reference.distances(drawn)
    return results


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(json.dumps(measure(*sys.argv[1:]), indent=1))
