"""The settings of promotion."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class PromoteConfig:
    when: Literal["better", "always", "never"] = "better"
    """`better` is for a version that passes the gates and beats the champion, if there is one."""
    allow_junk: bool = False
    """Switch off the gate against [junk](promotion.md#junk), for a test of the plumbing."""
    min_caption_gain: float | None = 0.0
    """Gate: `caption_gain` must be above this, which shows that the model uses its captions."""
    min_psnr: float | None = None
    """Gate: the VAE's `psnr` must be above this."""
    max_image_loss: float | None = None
    """Gate: the held-out `image_loss` must be below this."""
    max_frechet_distance: float | None = None
    """Gate: `frechet_distance` must be below this. It needs `evaluate.features`."""
    min_clip_score: float | None = None
    """Gate: `clip_score` must be above this. It needs `evaluate.clip`."""
    margin: float = field(default=2.0, metadata={"ge": 0})
    """The standard errors by which it must clear each gate, and at a first try the champion."""
    min_samples: int = field(default=20, metadata={"ge": 4})
    """With fewer images that neither model has trained on, they are not compared."""
    max_shrink: float | None = field(default=0.2, metadata={"ge": 0})
    """Stop before training if there are this share fewer images than the champion had."""
    max_growth: float | None = field(default=None, metadata={"ge": 0})
    """Stop before training if there are this share more. 1 allows twice as many."""
    max_removed: float | None = field(default=0.2, metadata={"ge": 0})
    """Stop before training if a larger share of the champion's images are gone or replaced."""
    max_recaptioned: float | None = field(default=0.2, metadata={"ge": 0})
    """Stop before training if a larger share of the champion's images lost a caption."""
    max_reject_rise: float | None = field(default=0.05, metadata={"ge": 0})
    """Stop before training if the share of rejected rows is this much above the champion's."""
    max_misfit: float | None = field(default=0.5, metadata={"ge": 0})
    """Stop before training if the champion finds a larger share of new images' captions wrong."""
    accept_data_change: bool = False
    """The change is deliberate: lift those limits, and compare on the present data alone."""
