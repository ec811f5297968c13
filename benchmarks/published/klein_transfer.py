"""Does `lora` teach a pretrained FLUX.2 klein images that it has never seen?

    python -m benchmarks.published.klein_transfer OLD_SOURCE NEW_SOURCE FOLDER

A small model of the real class is pretrained on the old source at 64 px, saved as a pipeline, and
then tuned on the new one. Its autoencoder has Stable Diffusion's weights in FLUX.2's class, and its
text encoder stays random. The models and `sheet.png` are left in the folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from benchmarks.classifier import read_labelled
from benchmarks.published.pipelines import klein
from flows.pipeline import pipeline
from infra import storage
from infra.images import ImagePolicy
from infra.services.embedded import prefect_api
from infra.sheets import SheetRow, contact_sheet
from tasks import load_bundle
from tasks.inference.publishing.export import export_model

_SIZE = 64
_NUM_SHOWN = 8
_COMMON = [
    f"data={{image_size: {_SIZE}, fit: crop}}",
    "dalle.lora.checkpoints=1",
    "dalle.text.max_tokens=16",  # The real 512 would be nearly all of the work.
    "dalle.train={batch_size: 16, precision: fp32, epochs: null, eval_every: 2000}",
    "evaluate={num_prompts: 2, samples_per_prompt: 2, task_samples: 2}",
    "sampling={steps: 20, guidance: 1}",
]
_PRETRAINING = [
    "data={max_samples: 640, eval_fraction: 0.03}",
    "dalle.lora.rank=null",
    "dalle.train={steps: 1200, lr: 6.0e-3, optimizer: muon}",
]
_TUNING = ["data.eval_fraction=0.15", "dalle.train={steps: 1200, lr: 4.0e-3}"]


@torch.no_grad()
def autoencoder(photos: Tensor) -> Any:
    """The two classes have the same layers, and FLUX.2's also holds its latents' statistics."""
    published: Any = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    vae: Any = diffusers.AutoencoderKLFlux2(latent_channels=published.config.latent_channels)
    vae.load_state_dict(vae.state_dict() | published.state_dict())
    signal = photos[:: len(photos) // 16].movedim(-1, 1) / 127.5 - 1
    packed = F.pixel_unshuffle(vae.encode(signal).latent_dist.mode(), 2)
    vae.bn.running_mean.copy_(packed.mean((0, 2, 3)))
    vae.bn.running_var.copy_(packed.var((0, 2, 3)))
    return vae


def measure(old: str, new: str, folder: Path) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    (photos, _), (others, captions) = (
        read_labelled(each, ImagePolicy(_SIZE), root) for each in (old, new)
    )
    if not (blank := folder / "blank").exists():
        torch.manual_seed(0)
        klein(width=96, depth=2, vae=autoencoder(photos)).save_pretrained(blank)

    def run(name: str, source: str, init: Path, changes: list[str]) -> dict[str, Any]:
        return pipeline("lora", source, name, [f"dalle.init=hf:{init}", *_COMMON, *changes])

    pretrained = run("base", old, blank, _PRETRAINING)["model"]
    if not (base := folder / "base").exists():
        export_model(pretrained, base, merge=True)
    tuned = run("tuned", new, base, _TUNING)

    bundle = load_bundle(tuned["model"])
    shown = range(0, len(others), len(others) // _NUM_SHOWN)[:_NUM_SHOWN]

    def draw(strength: float) -> list[Image.Image]:
        return [bundle.generate(captions[n], seed=n, adapter_strength=strength)[0] for n in shown]

    rows: list[SheetRow] = [
        ("The base", draw(0)),
        ("With the adapter, from the same seeds", draw(1)),
        ("Some of the new images", [others[n].numpy() for n in shown]),
    ]
    contact_sheet(rows).save(folder / "sheet.png")
    stages = tuned["stages"]
    metrics = stages["evaluate"]["metrics"]
    return {name: round(metrics[name], 3) for name in ("image_loss", "base_image_loss")} | {
        "images": stages["shard"]["metrics"]["num_train"]
    }


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with prefect_api():
        print(json.dumps(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3]).absolute()), indent=1))
