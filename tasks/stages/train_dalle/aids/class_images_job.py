"""Have the untuned base draw the class images that prior preservation trains on."""

import numpy as np
import torch

from infra.images import encode_png
from infra.sheets import contact_sheet
from infra.storage.manifest import Manifest
from models.examples import Example
from models.io.loading import ModelFiles
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import locator
from tasks.inference.on_mesh import placed_generator, undo_tuning
from tasks.jobs.host.work import Work
from tasks.stages.train_dalle.config import ClassImagesSpec
from tasks.training.data.text_states import tokenizer_of
from tasks.training.sampling import sampler_on

_NUM_SHOWN = 8


@torch.no_grad()
def make(work: Work, spec: ClassImagesSpec) -> Manifest:
    backend = work.backend
    stored = Manifest.load(work.job.sources["model"])
    parts = ModelFiles(locator(stored.files))
    model, _ = placed_generator(work, parts, spec.train)
    if parts.spec.lora:
        undo_tuning(model, parts, backend)
    (text,) = tokenizer_of(stored, work.job.sources).encode([spec.prompt])
    example = Example("text_to_image", text, grid=(spec.rows, spec.columns))
    sampler = sampler_on(backend, model, len(text))
    batches = []
    for start in range(0, spec.count, spec.batch_size):
        work.journal.progress(start, spec.count)
        keys = [(spec.seed, n) for n in range(start, min(start + spec.batch_size, spec.count))]
        with backend.autocast():
            batches.append(sampler.images([example] * len(keys), keys, spec.sampling))
    latents = torch.cat(batches)

    vae = parts.load_autoencoder(backend.device)
    shown = backend.fetch(vae.decode(latents[:_NUM_SHOWN].to(backend.device))).numpy()
    files = work.store("class_images.png", encode_png(contact_sheet([(spec.prompt, [*shown])])))
    as_stored = parts.spec.latents.to_stored(np.asarray(latents))
    files |= work.store("latents.npy", to_npy(as_stored))
    return work.job.manifest(files=files, details={"prompt": spec.prompt})
