"""Metrics for captioning, upscaling and following edges, in forms that need no class labels."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from infra.sheets import SheetRow
from models.bundle import Bundle
from models.conditions import canny, double, halve
from models.windows import spans
from tasks.evaluation.metrics.reconstruction import psnr, ssim

_CANDIDATES = 10
_SHOWN = 12
# An image of twice the size takes nine windows, so fewer are drawn.
_DOUBLED = 16


@dataclass(frozen=True)
class HeldOut:
    images: Sequence[np.ndarray]
    """uint8 [height, width, channels], each in one of the model's shapes."""
    captions: Sequence[Sequence[str]]


Illustrated = tuple[dict[str, float], list[SheetRow]]
"""Metrics, and rows of a sheet that shows what they were measured on."""


def captioning(bundle: Bundle, data: HeldOut) -> Illustrated:
    """Measure written captions, and the ranking of an image among up to ten with other ones."""
    written = bundle.caption(data.images)
    overlaps = [
        max(word_f1(ours, theirs) for theirs in truths)
        for ours, truths in zip(written, data.captions, strict=True)
    ]
    wins = []
    chances = []
    for place, (text, *_) in enumerate(data.captions):
        others = np.roll(np.arange(len(written)), -place).tolist()
        rivals = [k for k in others if text not in data.captions[k]][: _CANDIDATES - 1]
        own, *rest = np.array(bundle.rank(text, [data.images[k] for k in (place, *rivals)]))
        wins.append(all(own > score for score in rest))
        chances.append(1 / (1 + len(rivals)))
    metrics = {
        "caption_word_f1": statistics.fmean(overlaps),
        "rank_accuracy": statistics.fmean(wins),
        "rank_accuracy_by_chance": statistics.fmean(chances),
    }
    shown = zip(written[:_SHOWN], data.images, strict=False)
    # Three cells wide, to make room for the caption.
    return metrics, [(text, [image, None, None]) for text, image in shown]


def upscaling(bundle: Bundle, data: HeldOut) -> Illustrated:
    small = [halve(image) for image in data.images]
    ours = pixels_of(bundle.upscale(small, mode="low-level"))
    bicubic = [double(each) for each in small]
    doubled = pixels_of(bundle.upscale(data.images[:_DOUBLED]))
    metrics = {}
    truths = [torch.tensor(each[None]) for each in data.images]
    for name, images in {"upscale": ours, "bicubic": bicubic}.items():
        pairs = [(a, torch.tensor(b[None])) for a, b in zip(truths, images, strict=True)]
        errors = [(truth.double() - copy).square().mean().item() for truth, copy in pairs]
        metrics[f"{name}_psnr"] = psnr(statistics.fmean(errors))
        metrics[f"{name}_ssim"] = statistics.fmean(ssim(*pair).item() for pair in pairs)
    # Subjects have outlines in typical places, so even interpolation does not give a ratio of 1.
    smooth = [double(each) for each in data.images[:_DOUBLED]]
    for name, images in {"seam_ratio": doubled, "bicubic_seam_ratio": smooth}.items():
        if (ratio := seam_ratio(images, bundle.spec.latents.reduction)) is not None:
            metrics[name] = ratio
    label = "half size, bicubic, model, original, doubled"
    columns = zip(small[:_SHOWN], bicubic, ours, data.images, doubled, strict=False)
    return metrics, [(label, row) for row in columns]


def tracing(bundle: Bundle, data: HeldOut) -> Illustrated:
    edges = [canny(image) for image in data.images]
    drawn: dict[bool, list[Image.Image]] = {True: [], False: []}
    for seed, (image, (text, *_)) in enumerate(zip(data.images, data.captions, strict=True)):
        height, width, _ = image.shape
        drawn[True] += bundle.generate(text, seed=seed, edges=image)
        drawn[False] += bundle.generate(text, seed=seed, width=width, height=height)
    traced = pixels_of(drawn[True])
    free = pixels_of(drawn[False])
    metrics = {"edge_f1": edge_f1(edges, traced), "edge_f1_unconditioned": edge_f1(edges, free)}
    maps = [each[..., None] * np.uint8(255) for each in edges[:_SHOWN]]
    columns = zip(data.images, maps, traced, free, strict=False)
    return metrics, [("original, its edges, with them, without", row) for row in columns]


MEASURES: dict[str, Callable[[Bundle, HeldOut], Illustrated]] = {
    "image_to_text": captioning,
    "super_resolution": upscaling,
    "edges_to_image": tracing,
}


def word_f1(first: str, second: str) -> float:
    ours = Counter(first.lower().split())
    theirs = Counter(second.lower().split())
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def edge_f1(edges: Sequence[np.ndarray], images: Sequence[np.ndarray]) -> float:
    """Score the images' Canny edges against `edges`, pixel for pixel and pooled."""
    wanted = np.concatenate(edges, axis=None)
    found = np.concatenate([canny(image) for image in images], axis=None)
    return float(2 * (found & wanted).sum() / max(1, found.sum() + wanted.sum()))


def seam_ratio(doubled: Sequence[np.ndarray], cell: int) -> float | None:
    """Divide the mean step in value across windows' borders by that across other cells' borders.

    `cell` is the side of one in pixels. The result is None if there is nothing to compare with.
    """
    seams = []
    others = []
    for image, axis in itertools.product(doubled, (0, 1)):
        size = image.shape[axis] // (2 * cell)
        steps = np.abs(np.diff(np.moveaxis(image.astype(float), axis, 0), axis=0)).mean((1, 2))
        borders = steps[cell - 1 :: cell]
        is_seam = np.isin(np.arange(1, 2 * size), [end for _, end in spans(size)])
        seams.extend(borders[is_seam])
        others.extend(borders[~is_seam])
    return float(np.mean(seams) / np.mean(others)) if any(others) else None


def pixels_of(images: Sequence[Image.Image]) -> list[np.ndarray]:
    return [np.atleast_3d(np.asarray(image)) for image in images]
