"""Does `lora` teach a pretrained FLUX.2 klein images that it has never seen?

    python -m benchmarks.published.klein_transfer OLD_SOURCE NEW_SOURCE FOLDER

A small model of the real class is pretrained on the old source at 64 px, saved as a pipeline, and
then tuned on the new one. Its autoencoder learns from both, to stand for a published one that suits
any image. Its text encoder stays random. The models and `sheet.png` are left in the folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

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
_VAE_STEPS = 700
_COMMON = [
    f"data={{image_size: {_SIZE}, fit: crop}}",
    "dalle.text.max_tokens=24",  # The real 512 would be nearly all of the work.
    "dalle.train={batch_size: 16, precision: fp32, epochs: null}",
    "evaluate={batch_size: 16, num_prompts: 8, samples_per_prompt: 4}",
    "sampling={steps: 20, guidance: 2}",
]
_PRETRAINING = [
    "data={eval_fraction: 0.02, shard_size: 4096}",
    "dalle.lora.rank=null",
    "dalle.train={steps: 1500, lr: 4.0e-3, optimizer: muon, eval_every: 500}",
]
_TUNING = ["data.eval_fraction=0.2", "dalle.train={steps: 500, lr: 3.0e-3, eval_every: 100}"]


def train_vae(vae: Any, old: Tensor, new: Tensor) -> None:
    """Train on corners of half the side, with noise in the latents so that they are smooth."""
    optimizer = torch.optim.AdamW(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, _VAE_STEPS, pct_start=0.1)

    def draw(count: int) -> Tensor:
        chosen = [each[torch.randint(len(each), [count])] for each in (old, old, new)]
        return torch.cat(chosen).movedim(-1, 1) / 127.5 - 1

    for step in range(_VAE_STEPS):
        side = _SIZE if step > 0.9 * _VAE_STEPS else _SIZE // 2
        top, left = torch.randint(_SIZE - side + 1, [2]).tolist()
        signal = draw(3)[..., top : top + side, left : left + side]
        latents = vae.encode(signal).latent_dist.mode()
        copies = vae.decode(latents + 0.1 * latents.std() * torch.randn_like(latents)).sample
        F.mse_loss(copies, signal).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        packed = F.pixel_unshuffle(vae.encode(draw(32)).latent_dist.mode(), 2)
        vae.bn.running_mean.copy_(packed.mean((0, 2, 3)))
        vae.bn.running_var.copy_(packed.var((0, 2, 3)))


def measure(old: str, new: str, folder: Path) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    (photos, old_captions), (others, captions) = (
        read_labelled(each, ImagePolicy(_SIZE), root) for each in (old, new)
    )
    if not (blank := folder / "blank").exists():
        torch.manual_seed(0)
        made = klein(width=160, depth=2, vae_widths=(16, 32, 32, 64))
        train_vae(made.vae, photos, others)
        made.save_pretrained(blank)

    def run(name: str, source: str, init: Path, changes: list[str]) -> dict[str, Any]:
        return pipeline("lora", source, name, [f"dalle.init=hf:{init}", *_COMMON, *changes])

    pretrained = run("base", old, blank, _PRETRAINING)["model"]
    if not (base := folder / "base").exists():
        export_model(pretrained, base, merge=True)
    tuned = run("tuned", new, base, _TUNING)

    bundle = load_bundle(tuned["model"])
    familiar, unfamiliar = (each[:: len(each) // 8][:8] for each in (old_captions, captions))
    rows: list[SheetRow] = [
        ("The base, on its own captions", bundle.generate(familiar, adapter_strength=0)),
        ("The base, on the new captions", bundle.generate(unfamiliar, adapter_strength=0)),
        ("With the adapter", bundle.generate(unfamiliar)),
        ("The new images", [Image.fromarray(x.numpy()) for x in others[:: len(others) // 8][:8]]),
    ]
    contact_sheet(rows).save(folder / "sheet.png")
    stages = tuned["stages"]
    metrics = stages["evaluate"]["metrics"]
    return {name: round(metrics[name], 3) for name in ("image_loss", "base_image_loss")} | {
        "images": stages["shard"]["metrics"]["num_train"],
        "promoted": tuned["promoted"],
        "reason": tuned["reason"],
    }


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with prefect_api():
        print(json.dumps(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3]).absolute()), indent=1))
