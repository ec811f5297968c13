"""Have pretrained models judge what several checkpoints drew."""

import numpy as np

from infra.storage.manifest import Manifest
from models.conditions import resize
from tasks.artifacts.arrays import load_array, to_npy
from tasks.artifacts.bundles import autoencoder_of
from tasks.evaluation.metrics.feature_extractors import Features, JointFeatures, pin_extractors
from tasks.evaluation.subject.config import ReadingsSpec
from tasks.jobs.host.work import Work
from tasks.training.data.datasets import TokenDataset

_MOST_REFERENCES = 128
_FEATURE_SIZE = 224


def make(work: Work, spec: ReadingsSpec) -> Manifest:
    sources = work.job.sources
    extractors = pin_extractors(spec.choose.features, spec.choose.clip)
    features = Features(extractors["features"], _FEATURE_SIZE)
    joint = JointFeatures(extractors["clip"])
    references = _unit(features(_training_images(sources)))
    texts = joint.of_texts(spec.scene_texts)
    num_scenes = len(texts)
    likeness = []
    following = []
    for number in range(spec.num_probes):
        work.journal.progress(number, spec.num_probes)
        samples = load_array(Manifest.load(sources[f"probe-{number}"]), "samples")
        by_prompt = samples.reshape(spec.num_prompts, -1, *samples.shape[1:])
        similarities = _unit(features([*samples])) @ references.T
        likeness.append(similarities.mean(1).reshape(by_prompt.shape[:2]))

        # A scene's own text is weighed against the others', so the subject itself cancels out.
        vectors = joint.of_images([*np.concatenate(by_prompt[:num_scenes])])
        fits = (vectors @ texts.T).reshape(num_scenes, -1, num_scenes)  # [scene, seed, text]
        own = fits.diagonal(axis1=0, axis2=2).T
        following.append(own - (fits.sum(2) - own) / (num_scenes - 1))

    among = references @ references.T
    count = len(references)
    real = (among.sum() - among.trace()) / (count * (count - 1)) if count > 1 else 1
    files = work.store("likeness.npy", to_npy(np.stack(likeness)))
    files |= work.store("following.npy", to_npy(np.stack(following)))
    return work.job.manifest(files=files, details={"real_likeness": float(real)})


def _training_images(sources: dict[str, str]) -> list[np.ndarray]:
    latents = autoencoder_of(Manifest.load(sources["vae"]).files).latents
    train = TokenDataset(Manifest.load(sources["tokens"]), "train", latents)
    samples = {train.id_of(each): each for each in train.spread(_MOST_REFERENCES)}
    return [resize(train.pixels(each), _FEATURE_SIZE, _FEATURE_SIZE) for each in samples.values()]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
