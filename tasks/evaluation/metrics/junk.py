"""Telling from a model's evaluation that its samples, or a task's, are not worth looking at."""

import math
from collections.abc import Mapping

JUNK = "Its samples are probably junk"
_MARGIN = 2
"""The standard errors by which a sign must show, so that chance does not condemn a fair model."""
_MIN_PSNR = 13
_MIN_STEPS = 20
_MANY_COPIES = 0.2
_MAX_SHARE_OF_BASELINE = 0.98
_MIN_GAIN_PER_IMAGE = 1.5
"""In nats. A model with more follows its prompts, however much more the captions could tell."""
_MIN_SHARE_OF_WORD_GAIN = 0.5
_UNTRAINED = {"frequency_loss": "merely counting codes", "linear_filter_loss": "a linear filter"}
_BASELINES = {
    "image_to_text": (
        "captions and ranks",
        [("rank accuracy", "rank_accuracy", "rank_accuracy_by_chance")],
        "chance",
    ),
    "super_resolution": (
        "upscales",
        [("PSNR", "upscale_psnr", "bicubic_psnr"), ("SSIM", "upscale_ssim", "bicubic_ssim")],
        "bicubic interpolation",
    ),
    "edges_to_image": (
        "follows edges",
        [("edge F1", "edge_f1", "edge_f1_unconditioned")],
        "it does without seeing them",
    ),
}


def junk_warning(metrics: Mapping[str, float]) -> str | None:
    """Name the signs of junk, if there are any. A sign whose metrics are missing is left out."""
    checks = (
        _poor_reconstructions,
        _hardly_trained,
        _no_better_than_baseline,
        _ignores_captions,
        _no_likeness,
    )
    signs = [sign for check in checks if (sign := check(metrics))]
    return " ".join([f"{JUNK}.", *signs]) if signs else None


def _poor_reconstructions(metrics: Mapping[str, float]) -> str | None:
    if "psnr" not in metrics or metrics["psnr"] + _noise(metrics, "psnr") >= _MIN_PSNR:
        return None
    remedy = "train it for longer"
    if metrics.get("vae_is_published"):
        remedy = "raise data.image_size, or name another in vae.reuse"
    return f"The VAE gives images back at only {metrics['psnr']:.1f} dB: {remedy}."


def _hardly_trained(metrics: Mapping[str, float]) -> str | None:
    """On very plain or very few images, even such a model can beat the baselines."""
    steps = metrics.get("steps_from_nothing", math.inf)
    if steps >= _MIN_STEPS:
        return None
    return f"Its training from nothing ended at step {steps:.0f}: raise dalle.train.steps."


def _no_better_than_baseline(metrics: Mapping[str, float]) -> str | None:
    for name, baseline in _UNTRAINED.items():
        if name not in metrics:
            continue
        loss = metrics["image_loss"]
        if loss - _noise(metrics, "over_baseline") <= _MAX_SHARE_OF_BASELINE * metrics[name]:
            return None
        return (
            f"Its image loss is {loss:.3g}, and {baseline} gives {metrics[name]:.3g}: train it "
            "for longer, or on more images if its training loss is much lower."
        )
    return None


def _ignores_captions(metrics: Mapping[str, float]) -> str | None:
    """A fair model has little caption gain too if the captions say little about the images."""
    gain = metrics.get("caption_gain", 0)
    if gain == 0:  # The held-out images all have the same caption.
        return None
    most = gain + _noise(metrics, "caption_gain")
    expected = 0.0
    if "caption_gain_per_image" in metrics:
        most *= metrics["caption_gain_per_image"] / gain
        word_gain = metrics.get("word_gain", math.inf)
        if word_gain > _noise(metrics, "word_gain"):
            expected = min(_MIN_GAIN_PER_IMAGE, _MIN_SHARE_OF_WORD_GAIN * word_gain)
    if most >= expected:
        return None
    return (
        "It does almost as well with shuffled captions, so it hardly follows its prompts: train "
        "it for longer, and check that the captions describe their images."
    )


def _no_likeness(metrics: Mapping[str, float]) -> str | None:
    """Without held-out images, nothing else shows that a model has learned."""
    if "image_loss" in metrics or metrics.get("likeness", math.inf) > _noise(metrics, "likeness"):
        return None
    return "They are no more like your images than the base's are: train it for longer."


def _noise(metrics: Mapping[str, float], name: str) -> float:
    return _MARGIN * metrics.get(f"{name}_error", 0)


def lesser_warnings(metrics: Mapping[str, float]) -> list[str]:
    """Write a sentence for each fault that does not make a model junk."""
    warnings = list(weak_tasks(metrics).values())
    share = metrics.get("copied_share", 0)
    # Where the images are very plain, even held-out ones pass for copies.
    if share >= _MANY_COPIES + metrics.get("held_out_copied_share", 0):
        warnings.append(
            f"{share:.0%} of its samples are copies of training images, as its sheet of nearest "
            "images shows. Train it for less long, or on more images."
        )
    return warnings


def weak_tasks(metrics: Mapping[str, float]) -> dict[str, str]:
    """Write a sentence for each task that the model does no better than a baseline without it."""
    found = {}
    for task, (verb, pairs, baseline) in _BASELINES.items():
        (label, ours, theirs), *_ = pairs
        if ours in metrics and all(metrics[a] <= metrics[b] for _, a, b in pairs):
            found[task] = (
                f"This model {verb} no better than {baseline}: on held-out images its {label} is "
                f"{metrics[ours]:.3g}, against {metrics[theirs]:.3g}. Train it for longer, or "
                f"raise dalle.tasks.{task}."
            )
    return found
