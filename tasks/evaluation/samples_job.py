"""Draw an image for each of some held-out samples, and keep it with the original and its copy."""

import numpy as np
import torch

from infra import storage
from infra.storage.manifest import Manifest
from models.io.loading import ModelFiles, create_generator
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import locator
from tasks.evaluation.config import SamplesSpec
from tasks.evaluation.drawing import draw_one_for_each
from tasks.jobs.host.work import Work
from tasks.training.data.datasets import TokenDataset
from tasks.training.data.text_states import tokenizer_of
from tasks.training.state import load


@torch.no_grad()
def make(work: Work, spec: SamplesSpec) -> Manifest:
    backend = work.backend
    stored = Manifest.load(work.job.sources["model"])
    files = ModelFiles(locator(stored.files))
    model = create_generator(files.spec)
    load(model, files.weights(), backend)
    vae = files.load_autoencoder(backend.device)
    held_out = TokenDataset(Manifest.load(work.job.sources["tokens"]), "eval", files.spec.latents)
    samples = np.array(spec.samples)
    captions = [texts[0] for _, texts in held_out[samples]]
    texts = tokenizer_of(stored).encode(captions)
    originals = np.stack([held_out.pixels(each) for each in samples])
    copies = [
        backend.fetch(vae.decode(vae.encode(batch.to(backend.device))))
        for batch in torch.from_numpy(originals).split(spec.batch_size)
    ]
    arrays = {
        "samples": draw_one_for_each(work, model, vae, texts, spec.sampling, spec.batch_size),
        "originals": originals,
        "reconstructions": torch.cat(copies).numpy(),
    }
    output = work.store("captions.json", storage.to_json(captions))
    for name, array in arrays.items():
        output |= work.store(f"{name}.npy", to_npy(array))
    return work.job.manifest(files=output)
