"""Draw an image for each of some held-out samples, and keep it with the original and its copy."""

import numpy as np
import torch

from infra import storage
from infra.storage.manifest import Manifest
from models.io.loading import empty_transformer, load_vae, open_weights
from models.sequences import Example
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.bundles import locator
from tasks.evaluation.config import SamplesSpec
from tasks.jobs.host.work import Work
from tasks.stages.train_dalle.job import tokens_for
from tasks.training.data.text_states import tokenizer_of
from tasks.training.state import load


@torch.no_grad()
def make(work: Work, spec: SamplesSpec) -> Manifest:
    backend, held_out = work.backend, tokens_for(work, "eval")
    stored = Manifest.load(work.job.sources["model"])
    locate, samples = locator(stored.files), spec.samples
    model, vae = empty_transformer(locate), load_vae(locate, backend.device)
    load(model, open_weights("transformer", locate), backend)
    captions = [texts[0] for _, texts in held_out[np.array(samples)]]
    texts = tokenizer_of(stored).encode(captions)
    length = max(map(len, texts)) if backend.fixed_shapes else None
    sampler = model.sampler(length, backend.end_step, backend.fetch)
    sets: dict[str, list[np.ndarray]] = {"samples": [], "originals": [], "reconstructions": []}
    for start in range(0, len(samples), spec.batch_size):
        work.journal.progress(start, len(samples))
        rows = range(len(samples))[start : start + spec.batch_size]
        examples = [Example("text_to_image", texts[row]) for row in rows]
        draws = [(spec.seed, row) for row in rows]
        with backend.autocast():
            codes = sampler.images(examples, draws, spec.sampling)
        originals = np.stack([held_out.pixels(np.array(samples[row])) for row in rows])
        sets["originals"].append(originals)
        encoded = vae.encode(torch.from_numpy(originals).to(backend.device))
        for name, each in {"samples": codes.to(backend.device), "reconstructions": encoded}.items():
            sets[name].append(backend.fetch(vae.decode(each)).numpy())
    files = work.store("captions.json", storage.to_json(captions))
    for name, batches in sets.items():
        files |= work.store(f"{name}.npy", to_npy(np.concatenate(batches)))
    return work.job.manifest(files=files)
