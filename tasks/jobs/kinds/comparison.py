"""Give two models that share a VAE the same held-out samples, and compare them sample by sample."""

import numpy as np

from infra.manifest import Manifest
from models.bundle import empty_transformer, load_tokenizer
from models.sequences import Example, build_sequences
from tasks.bundles import locator
from tasks.config import DalleSettings
from tasks.jobs.kinds.dalle import tokens_for
from tasks.jobs.work import Work
from tasks.keys import from_json
from tasks.training.cost import Cost
from tasks.training.objective import sample_losses
from tasks.training.state import load
from tasks.training.step import Inputs


def make(work: Work) -> Manifest:
    samples = tokens_for(work, "eval")[np.array(work.job.config["samples"])]
    ours, theirs = (_image_losses(work, name, samples) for name in ("challenger", "champion"))
    metrics = {
        "samples": len(samples),
        "challenger_loss": ours.mean(),
        "champion_loss": theirs.mean(),
        "standard_error": (theirs - ours).std(ddof=1) / len(samples) ** 0.5,
    }
    return work.job.manifest(metrics={name: float(value) for name, value in metrics.items()})


def _image_losses(work: Work, name: str, samples: list[tuple[np.ndarray, list[str]]]) -> np.ndarray:
    locate, backend = locator(Manifest.load(work.job.sources[name]).files), work.backend
    model = empty_transformer(locate)
    texts = load_tokenizer(locate).encode([captions[0] for _, captions in samples])
    longest = max(map(len, texts))
    config = work.fit(
        from_json(DalleSettings, work.job.config["stage"]).train, Cost(model, longest)
    )
    load(model, "transformer", locate, backend)

    def inputs(rows: np.ndarray) -> Inputs:
        examples = [Example("text_to_image", texts[row], samples[row][0]) for row in rows]
        return (
            build_sequences(examples, model.vocabulary, longest if backend.fixed_shapes else None),
        )

    return sample_losses(model, inputs, len(samples), config, backend)["image_loss"]
