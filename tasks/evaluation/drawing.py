"""Drawing an image for each of many captions, for pretrained models to judge."""

from collections.abc import Sequence

import numpy as np

from models.config import SamplingConfig
from models.examples import Example, Text
from models.interfaces import Autoencoder, Generator, Runtime
from tasks.jobs.host.work import Work


def draw_one_for_each(
    work: Work,
    model: Generator,
    vae: Autoencoder,
    texts: Sequence[Text],
    sampling: SamplingConfig,
    batch_size: int,
) -> np.ndarray:
    """Return the pixels. Each image has noise of its own, since many captions may be the same."""
    backend = work.backend
    length = max(map(len, texts)) if backend.fixed_shapes else None
    sampler = model.sampler(Runtime(length, backend.end_step, backend.fetch))
    drawn = []
    for start in range(0, len(texts), batch_size):
        work.journal.progress(start, len(texts))
        rows = range(len(texts))[start : start + batch_size]
        examples = [Example("text_to_image", texts[row]) for row in rows]
        keys = [(work.job.config["seed"], row) for row in rows]
        with backend.autocast():
            latents = sampler.images(examples, keys, sampling)
        drawn.append(backend.fetch(vae.decode(latents.to(backend.device))).numpy())
    return np.concatenate(drawn)
