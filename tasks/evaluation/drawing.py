"""Drawing an image for each of many captions, for pretrained models to judge."""

from collections.abc import Sequence

import numpy as np

from models.batching import map_by_shape
from models.config import SamplingConfig
from models.examples import Example, Shape, Text
from models.interfaces import Autoencoder, Generator
from tasks.jobs.host.work import Work
from tasks.training.sampling import sampler_on
from tasks.training.sizing.halving import BatchLimit


def draw_one_for_each(
    work: Work,
    model: Generator,
    vae: Autoencoder,
    texts: Sequence[Text],
    grids: Sequence[Shape],
    sampling: SamplingConfig,
    batch_size: int,
) -> list[np.ndarray]:
    """Return the pixels. Each image has noise of its own, since many captions may be the same."""
    backend = work.backend
    sampler = sampler_on(backend, model, max(map(len, texts)))
    decoding = BatchLimit("decoding images", vae, backend)
    num_drawn = 0

    def draw(rows: list[int]) -> np.ndarray:
        nonlocal num_drawn
        work.journal.progress(num_drawn, len(texts))
        num_drawn += len(rows)
        examples = [Example("text_to_image", texts[row], grid=grids[row]) for row in rows]
        keys = [(work.job.config["seed"], row) for row in rows]
        with backend.autocast():
            latents = sampler.images(examples, keys, sampling)
        return backend.fetch(decoding.map(vae.decode, latents.to(backend.device))).numpy()

    return map_by_shape(draw, grids, batch_size)
