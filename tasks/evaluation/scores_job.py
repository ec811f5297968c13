"""Have pretrained models judge what a model drew."""

import json

from infra.storage.manifest import File, Manifest
from tasks.artifacts.arrays import load_images, to_npy
from tasks.evaluation.config import ScoresSpec
from tasks.evaluation.metrics.distances import (
    caption_gains,
    frechet_distance,
    frechet_error,
    kernel_distance,
    kernel_distance_by_image,
    precision_and_recall,
)
from tasks.evaluation.metrics.feature_extractors import (
    Features,
    InceptionFeatures,
    clip_scores,
    pin_extractors,
)
from tasks.evaluation.metrics.paired import standard_error
from tasks.jobs.host.work import Work


def make(work: Work, spec: ScoresSpec) -> Manifest:
    config = spec.evaluate
    drawn = Manifest.load(work.job.sources["drawn"])
    extractors = pin_extractors(config.features, config.clip)
    samples = load_images(drawn, "samples")
    originals = load_images(drawn, "originals")
    metrics: dict[str, float] = {"scored_samples": len(samples)}
    files: dict[str, File] = {}
    if "features" in extractors:
        features = Features(extractors["features"], config.feature_size)
        reference = features(originals)
        ours = features(samples)
        copies = features(load_images(drawn, "reconstructions"))
        for prefix, found in {"": ours, "reconstruction_": copies}.items():
            metrics[f"{prefix}frechet_distance"] = frechet_distance(found, reference)
            metrics[f"{prefix}kernel_distance"] = kernel_distance(found, reference)
        metrics["frechet_distance_error"] = frechet_error(ours, reference)
        metrics["precision"], metrics["recall"] = precision_and_recall(ours, reference)
        # Comparisons pair these with another model's.
        files |= work.store("distances.npy", to_npy(kernel_distance_by_image(ours, reference)))
        files |= work.store("gains.npy", to_npy(caption_gains(ours, reference)))
    if config.inception:
        metrics["inception_fid"] = frechet_distance(*map(InceptionFeatures(), (samples, originals)))
    if "clip" in extractors:
        captions = json.loads(drawn.files["captions.json"].read())
        of_samples, of_originals = clip_scores(extractors["clip"], captions, [samples, originals])
        metrics["clip_score"] = float(of_samples.mean())
        metrics["clip_score_error"] = standard_error(of_samples)
        metrics["held_out_clip_score"] = float(of_originals.mean())
    return work.job.manifest(files=files, metrics=metrics)
