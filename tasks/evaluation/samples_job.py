"""Draw an image for each of some held-out samples, and keep it with the original and its copy."""

import numpy as np
import torch

from infra import storage
from infra.storage.manifest import Manifest
from models.batching import map_by_shape
from models.io.loading import ModelFiles
from tasks.artifacts.arrays import images_to_npy
from tasks.artifacts.bundles import locator
from tasks.evaluation.config import SamplesSpec
from tasks.evaluation.drawing import draw_one_for_each
from tasks.inference.on_mesh import placed_generator
from tasks.jobs.host.work import Work
from tasks.training.data.datasets import TokenDataset
from tasks.training.data.text_states import tokenizer_of


@torch.no_grad()
def make(work: Work, spec: SamplesSpec) -> Manifest:
    backend = work.backend
    stored = Manifest.load(work.job.sources["model"])
    files = ModelFiles(locator(stored.files))
    model, _ = placed_generator(work, files, spec.train)
    vae = files.load_autoencoder(backend.device)
    held_out = TokenDataset(Manifest.load(work.job.sources["tokens"]), "eval", files.spec.latents)
    samples = np.array(spec.samples)
    captions = [texts[0] for _, texts in held_out[samples]]
    texts = tokenizer_of(stored, work.job.sources).encode(captions)
    originals = [held_out.pixels(each) for each in samples]
    grids = [vae.spec.grid_at(each.shape) for each in originals]

    def reconstruct(rows: list[int]) -> np.ndarray:
        pixels = torch.from_numpy(np.stack([originals[row] for row in rows]))
        return backend.fetch(vae.decode(vae.encode(pixels.to(backend.device)))).numpy()

    images = {
        "samples": draw_one_for_each(
            work, model, vae, texts, grids, spec.sampling, spec.batch_size
        ),
        "originals": originals,
        "reconstructions": map_by_shape(reconstruct, grids, spec.batch_size),
    }
    output = work.store("captions.json", storage.to_json(captions))
    for name, each in images.items():
        output |= work.store(f"{name}.npy", images_to_npy(each))
    return work.job.manifest(files=output)
