"""Does LoRA on a pretrained Janus beat its base, and training from nothing for the same time?

    python -m benchmarks.published.transfer OLD_SOURCE NEW_SOURCE FOLDER

A small Janus is pretrained on the old source, and then tuned on 200 images of the new one. Its
VQ-VAE learns from both, to stand for a published one that suits any image.
The models and the sheets are left in the folder.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.classifier import read_labelled
from benchmarks.published import stand_ins
from flows.pipeline import pipeline
from infra import storage
from infra.images import ImagePolicy
from infra.services.embedded import prefect_api
from tasks.inference.publishing.export import export_model

_VQ_STEPS = 800
_NUM_CODES = 256
_PRETRAINING = "steps: 1200, lr: 6.0e-3, eval_every: 1200"
_TUNING = "hours: 0.012, eval_every: 50, patience: 3"
_COMMON = "dalle.train={batch_size: 16, optimizer: muon, precision: fp32}"
_RATES = (3e-3, 1e-2)


def train_vq(model: Any, images: Tensor) -> None:
    """Train a VQ-VAE whose codes are fixed points on a sphere, so that none falls out of use."""
    codebook = F.normalize(torch.randn_like(model.quantize.embedding.weight), dim=-1)
    model.quantize.embedding.weight.data.copy_(codebook)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, _VQ_STEPS, pct_start=0.1)
    for _ in range(_VQ_STEPS):
        signal = images[torch.randint(len(images), [8])].movedim(-1, 1) / 127.5 - 1
        latents = F.normalize(model.quant_conv(model.encoder(signal)), dim=1).movedim(1, -1)
        vectors = latents + (codebook[(latents @ codebook.T).argmax(-1)] - latents).detach()
        copies = model.decoder(model.post_quant_conv(vectors.movedim(-1, 1)))
        F.mse_loss(copies, signal).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def measure(old: str, new: str, folder: Path) -> dict[str, Any]:
    root = str(storage.home() / "storage")
    (images, captions), (others, _) = (read_labelled(s, ImagePolicy(32), root) for s in (old, new))
    model = stand_ins.random_janus(stand_ins.janus_config(128, 4, 8, _NUM_CODES, embed_dim=4))
    train_vq(model.model.vqmodel, torch.cat([images[:: -(-len(images) // len(others))], others]))
    blank = stand_ins.save_janus(model, folder / "blank", sorted(set(captions)))

    def run(name: str, source: str, init: Path, *changes: str) -> dict[str, Any]:
        return pipeline("finetune", source, name, [f"dalle.init=hf:{init}", _COMMON, *changes])

    whole = "dalle.lora.rank=null"
    data = "data={max_samples: 8000, eval_fraction: 0.02, shard_size: 4096}"
    export_model(
        run("base", old, blank, whole, data, f"dalle.train={{{_PRETRAINING}}}")["model"],
        base := folder / "base",
        merge=True,
    )
    results = {}
    for name, init, changes in [("lora", base, []), ("from_nothing", blank, [whole])]:
        changes = [*changes, "data={max_samples: 400, eval_fraction: 0.5}", "promote.when=never"]
        runs = [
            run(name, new, init, *changes, f"dalle.train={{{_TUNING}, lr: {lr}}}")["stages"]
            for lr in _RATES
        ]
        best = min(runs, key=lambda stages: stages["evaluate"]["metrics"]["image_loss"])
        metrics = best["evaluate"]["metrics"] | best["train_dalle"]["metrics"]
        shown = ("image_loss", "base_image_loss", "steps", "best_step")
        results[name] = {each: round(metrics[each], 3) for each in shown}
        results[name] |= {"images": best["shard"]["metrics"]["num_train"]}
        results[name] |= {"sheets": best["evaluate"]["uri"]}
    return results


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with prefect_api():
        print(json.dumps(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3]).absolute()), indent=1))
