"""What each metric is called and means, wherever a person reads it."""

from collections.abc import Mapping

METRICS = {
    "psnr": ("PSNR (dB)", "How faithfully the VAE gives images back. Higher is better."),
    "ssim": ("SSIM", "The same for structure, up to 1."),
    "code_usage": ("Code usage", "The share of the VAE's codes that held-out images use."),
    "image_loss": ("Image loss", "Nats a token, or a flow model's error. Lower is better."),
    "base_image_loss": ("Before tuning", "The image loss of the untuned base."),
    "frequency_loss": ("From code counts alone", "The loss of a model that has learned nothing."),
    "shuffled_loss": ("With shuffled captions", "The image loss when each has another's caption."),
    "caption_gain": ("Caption gain", "The rise from shuffling. At 0, the model ignores captions."),
    "frechet_distance": ("Fréchet distance", "Samples from held-out images. Lower is better."),
    "kernel_distance": ("Kernel distance", "The same, and unbiased by how many there are."),
    "precision": ("Precision", "The share of samples that look like held-out images."),
    "recall": ("Recall", "The share of held-out images that some samples look like."),
    "inception_fid": ("FID", "The Fréchet distance on Inception's features."),
    "reconstruction_frechet_distance": ("Of reconstructions", "The Fréchet distance of the VAE."),
    "clip_score": ("CLIP score", "How well samples fit their captions. Higher is better."),
    "held_out_clip_score": ("Of real images", "The same for the held-out images."),
    "nearest_distance": ("To the training data", "A sample's RMS distance from the nearest."),
    "held_out_nearest_distance": ("From held-out data", "Samples far below this may be copies."),
    "copied_share": ("Copies", "The share of samples that are copies of a training image."),
    "likeness": ("Likeness", "How far samples have come from the base's to the subject, up to 1."),
    "prompt_following": ("Prompt following", "In new scenes, as a share of the base's."),
    "drift": ("Drift", "How far images without the trigger have come towards the subject."),
    "caption_word_f1": ("Caption word F1", "Words shared with the true caption, up to 1."),
    "rank_accuracy": ("Rank accuracy", "How often a caption's own image ranks first of ten."),
    "upscale_psnr": ("Upscaled PSNR (dB)", "Images halved, then upscaled by the model."),
    "bicubic_psnr": ("Bicubic PSNR (dB)", "The same, upscaled by interpolation."),
    "seam_ratio": ("Seam ratio", "Steps across a doubled image's windows, over other steps."),
    "bicubic_seam_ratio": ("Without windows", "The same, doubled by interpolation."),
    "edge_f1": ("Edge F1", "How well images follow the edges that they are given, up to 1."),
    "edge_f1_unconditioned": ("Without the edges", "The same from the caption alone."),
}
"""The label and the meaning of each metric that reports and cards show, in their order."""

_OF_A_VAE = ("psnr", "ssim", "code_usage", "codes_used", "reconstruction_frechet_distance")
_LOSSLESS_PSNR = 100

# In a stage's output, every loss is on held-out data. On a curve, `loss` is the training loss.
_IN_A_LINE = {
    "loss": "held-out loss",
    "held_out_loss": "held-out loss",
    "image_loss": "held-out image loss",
    "base_image_loss": "untuned",
    "psnr": "PSNR",
    "ssim": "SSIM",
    "mfu": "MFU",
    "frechet_distance": "Fréchet distance",
    "clip_score": "CLIP score",
}


def format_metric(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or value % 1 == 0 else f"{value:.4g}"


def works_on_pixels(metrics: Mapping[str, float]) -> bool:
    """Such a model has no VAE, and so nothing is lost."""
    return metrics.get("psnr", 0) >= _LOSSLESS_PSNR


def worth_showing(metrics: Mapping[str, float]) -> dict[str, float]:
    """Without those of a VAE, if the model has none."""
    unfit = _OF_A_VAE if works_on_pixels(metrics) else ()
    return {name: value for name, value in metrics.items() if name not in unfit}


def format_metrics(metrics: Mapping[str, float], *names: str) -> str:
    """Those of the named metrics that there are, as one line of text."""
    return ", ".join(
        f"{_IN_A_LINE.get(name, name.replace('_', ' '))} {format_metric(metrics[name])}"
        for name in names
        if name in worth_showing(metrics)
    )


def metrics_heading(metrics: Mapping[str, float]) -> str:
    """A model that learned from every image has been measured only by what it draws."""
    has_only_samples = "copied_share" in metrics and "image_loss" not in metrics
    return "On its samples" if has_only_samples else "On held-out data"
