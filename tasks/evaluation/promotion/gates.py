"""The limits that a version must clear before it is compared with the champion."""

from collections.abc import Mapping
from dataclasses import replace

from tasks.data.shards import ShardSet, read_index
from tasks.evaluation.metrics.junk import junk_warning
from tasks.evaluation.promotion.config import PromoteConfig

_GATES = (
    "min_caption_gain",
    "min_psnr",
    "max_image_loss",
    "max_frechet_distance",
    "min_clip_score",
)


def for_data(config: PromoteConfig, shards: ShardSet) -> PromoteConfig:
    """Leave out the usual gate on captions if the held-out images all have the same one."""
    if config.min_caption_gain != 0:
        return config
    seen: set[str] = set()
    for shard in shards.shards("eval"):
        seen.update(each[0] for each in read_index(shard.index)["captions"].to_pylist())
        if len(seen) > 1:
            return config
    return replace(config, min_caption_gain=None)


def gated_metrics(config: PromoteConfig) -> list[str]:
    """The names of the metrics that have a limit."""
    return [gate.partition("_")[2] for gate in _GATES if getattr(config, gate) is not None]


def failed_gates(metrics: Mapping[str, float], config: PromoteConfig) -> list[str]:
    """Say why each gate fails. A metric must clear its limit by `config.margin` standard errors."""
    failures = []
    if not config.allow_junk and (warning := junk_warning(metrics)):
        failures.append(warning)
    for gate in _GATES:
        limit = getattr(config, gate)
        if limit is None:
            continue
        bound, _, name = gate.partition("_")
        if (value := metrics.get(name)) is None:
            failures.append(f"promote.{gate} needs held-out images, and it learned from them all.")
            continue
        noise = config.margin * metrics.get(f"{name}_error", 0)
        clearance = value - limit if bound == "min" else limit - value
        if clearance > noise:
            continue
        side = "above" if bound == "min" else "below"
        failure = f"Its {name} of {value:.4g} is not {side} promote.{gate}={limit:g}"
        failure += f" by the {noise:.2g} allowed for noise." if noise else "."
        if name == "caption_gain" and value == 0:
            failure += (
                " The held-out images all have the same caption. If that is intended, set "
                "promote.min_caption_gain=null."
            )
        elif name == "caption_gain":
            failure += (
                " That does not show that it follows its captions: train it for longer or on more "
                "images, and check that the captions describe them."
            )
        failures.append(failure)
    return failures
