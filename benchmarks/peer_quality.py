"""What a `diffusers` U-Net learns by flow matching in a set time, judged as our models are.

    python -m benchmarks.peer_quality SECONDS TRAIN_SOURCE TEST_SOURCE [--latents COUNT]

SECONDS is processor time. The U-Net has our precision and our tuning of the process, and is given
each caption as a class. It learns pixels at 32 px, and folds 2 x 2 of them into channels as our
`flow` does. With `--latents` it learns what our `latent` does at 128 px, and draws for the captions
of COUNT test images.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.classifier import Classifier, read_labelled
from benchmarks.reference import COUNT, PhotoReference, Reference
from infra import storage
from infra.devices.backends import Backend
from infra.images import ImagePolicy
from infra.runtime.memory import tune_for_compute
from models.io.published import import_library


class Settings(NamedTuple):
    shape: tuple[int, int, int]  # The channels, the rows and the columns of what it learns
    fold: int  # The side of the squares that are folded into channels
    widths: tuple[int, ...]  # Of each level of the U-Net
    lr: float
    guidances: tuple[float, ...]


PIXELS = Settings((3, 32, 32), fold=2, widths=(32, 64, 96), lr=2e-3, guidances=(2, 3))
# These were chosen on held-out training photographs, by the judge that chose those of `latent`.
LATENTS = Settings((4, 16, 16), fold=1, widths=(48, 64), lr=4e-3, guidances=(2,))
_AUTOENCODER = "stabilityai/sd-vae-ft-mse"
_BATCH_SIZE = 32
_CAPTION_DROPOUT = 0.1
_STEPS = 16


class Peer:
    def __init__(self, num_classes: int, settings: Settings) -> None:
        torch.manual_seed(0)
        tune_for_compute()
        self._settings = settings
        self._backend = Backend.on("cpu", "fast")
        self._no_class = num_classes
        channels = settings.shape[0] * settings.fold**2
        self._unet = import_library("diffusers").UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=settings.widths,
            down_block_types=["DownBlock2D"] * len(settings.widths),
            up_block_types=["UpBlock2D"] * len(settings.widths),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=32,
            resnet_time_scale_shift="scale_shift",
            num_class_embeds=num_classes + 1,
        )
        self._unet.to(memory_format=torch.channels_last)

    def _velocity(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        fold = self._settings.fold
        with self._backend.autocast():
            folded = F.pixel_unshuffle(x, fold).contiguous(memory_format=torch.channels_last)
            return F.pixel_shuffle(self._unet(folded, 1000 * sigma, labels).sample.float(), fold)

    def train(self, data: Tensor, labels: Tensor, seconds: float) -> int:
        """Train on floats in the settings' shape for that long, and return the number of steps."""
        optimizer = torch.optim.AdamW(self._unet.parameters(), betas=(0.9, 0.95), fused=True)
        started = time.process_time()
        steps = 0
        while (done := (time.process_time() - started) / seconds) < 1:
            height = min(25 * done + 0.01, 1, (1 - done) / 0.4)
            optimizer.param_groups[0]["lr"] = self._settings.lr * height
            rows = torch.randint(len(data), [_BATCH_SIZE])
            clean = data[rows]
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
        x = torch.randn(len(labels), *self._settings.shape)
        both = torch.cat([labels, torch.full_like(labels, self._no_class)])
        for sigma in torch.linspace(1, 0, _STEPS + 1)[:-1]:
            found = self._velocity(x.repeat(2, 1, 1, 1), sigma.expand(len(both)), both)
            wanted, without = found.chunk(2)
            x = x - without.lerp(wanted, guidance) / _STEPS
        return x


def to_signal(images: Tensor) -> Tensor:
    """Turn uint8 [count, height, width, channels] into floats from -1 to 1, channels first."""
    return images.movedim(-1, 1) / 127.5 - 1


def to_pixels(signal: Tensor) -> Tensor:
    return ((signal.clamp(-1, 1) + 1) * 127.5).round().byte().movedim(1, -1)


def _in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor, size: int) -> Tensor:
    return torch.cat([function(batch) for batch in inputs.split(size)])


def measure_pixels(seconds: float, *sources: str) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    (train, captions), (test, _) = (read_labelled(s, ImagePolicy(32), root) for s in sources)
    judge = Classifier(train, captions)
    peer = Peer(len(judge.classes), PIXELS)
    reference = Reference(test, judge)
    labels = torch.tensor([*map(judge.classes.index, captions)])
    results: dict[str, Any] = {"steps": peer.train(to_signal(train), labels, seconds)}
    asked = torch.arange(COUNT) % len(judge.classes)
    for guidance in PIXELS.guidances:
        drawn = to_pixels(torch.cat([peer.draw(each, guidance) for each in asked.split(50)]))
        agreement = judge.agreement(drawn, [judge.classes[each] for each in asked])
        results[f"guidance={guidance}"] = {"agreement": agreement} | reference.distances(drawn)
    return results


def measure_latents(
    seconds: float, train_source: str, test_source: str, count: int
) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    policy = ImagePolicy(128)
    vae = import_library("diffusers").AutoencoderKL.from_pretrained(_AUTOENCODER)
    vae.requires_grad_(False)
    scale = vae.config.scaling_factor
    # Like our model, it does not learn from the images that a run holds out.
    train, captions = read_labelled(train_source, policy, root, splits=["train"])
    latents = _in_batches(lambda x: vae.encode(to_signal(x)).latent_dist.mode() * scale, train, 8)
    classes = sorted(set(captions))
    peer = Peer(len(classes), LATENTS)
    labels = torch.tensor([*map(classes.index, captions)])
    results: dict[str, Any] = {"steps": peer.train(latents, labels, seconds)}
    test = read_labelled(test_source, policy, root)
    reference = PhotoReference(read_labelled(train_source, policy, root), test)
    wanted = test[1][:count]
    asked = torch.tensor([*map(classes.index, wanted)])
    for guidance in LATENTS.guidances:
        torch.manual_seed(0)
        drawn = torch.cat([peer.draw(each, guidance) for each in asked.split(50)])
        images = _in_batches(lambda x: to_pixels(vae.decode(x / scale).sample), drawn, 8)
        results[f"guidance={guidance}"] = reference.scores(images, wanted)
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peer_quality", description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("train_source")
    parser.add_argument("test_source")
    parser.add_argument("--latents", type=int, metavar="COUNT")
    options = parser.parse_args()
    sources = options.train_source, options.test_source
    if options.latents:
        results = measure_latents(options.seconds, *sources, options.latents)
    else:
        results = measure_pixels(options.seconds, *sources)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
