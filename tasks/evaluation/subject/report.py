"""The choice of a checkpoint as one self-contained page of HTML."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from infra.images import to_pillow
from infra.storage.manifest import Manifest
from tasks.artifacts.arrays import load_array
from tasks.data.shards import REPORT
from tasks.evaluation.subject.choice import Choice
from tasks.evaluation.subject.prompts import Prompts
from tasks.reporting.inlining import jpeg_url

_SEEDS_SHOWN = 2
_THUMBNAIL = 224
# A chart's plot lies between these coordinates of its SVG.
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 286, 10, 110
_CURVES = {
    "merit": (
        "Merit",
        "The likeness, less what each fault costs. The first near the top is chosen.",
    ),
    "likeness": ("Likeness", "0% is the base, and 100% is as alike as your images are."),
    "prompt_following": ("Prompt following", "In new scenes, as a share of the base's."),
    "drift": ("Drift", "The likeness of what is drawn without the trigger. Lower is better."),
    "copying": ("Copies", "The share of samples that are copies of a training image."),
}


def html_report(
    name: str, choice: Choice, prompts: Prompts, probes: Sequence[Manifest], loss_note: str
) -> str:
    """`probes` has the base's samples first. `loss_note` says where the losses come from."""
    measures = [choice.scale.measures(choice.scale.base), *choice.measures]
    steps = [0, *choice.steps]
    rows = [
        {"step": step, "measures": own, "cells": _cells(probe, len(prompts.all))}
        for step, own, probe in zip(steps, measures, probes, strict=True)
    ]
    charts = [
        _chart(choice, title, meaning, [getattr(each, key) for each in measures], "z.0%", (0, 1))
        for key, (title, meaning) in _CURVES.items()
        if key != "prompt_following" or choice.scale.can_judge_scenes
    ]
    if choice.losses is not None:
        charts.append(_chart(choice, "Held-out loss", loss_note, choice.losses.tolist(), ".3f"))
    template = Path(__file__).with_name(REPORT).read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        name=name,
        choice=choice,
        prompts=prompts,
        rows=rows,
        charts=charts,
        loss_note=loss_note,
        pairs=_nearest_pairs(probes[choice.best + 1], len(prompts.all), prompts.num_triggered),
    )


def _cells(probe: Manifest, num_prompts: int) -> list[list[dict[str, Any]]]:
    """Return the first samples of each prompt."""
    samples = load_array(probe, "samples")
    copies = load_array(probe, "copies")
    places = np.arange(len(samples)).reshape(num_prompts, -1)[:, :_SEEDS_SHOWN]
    return [[{"image": _jpeg(samples[n]), "is_copy": copies[n]} for n in row] for row in places]


def _nearest_pairs(probe: Manifest, num_prompts: int, num_shown: int) -> list[dict[str, Any]]:
    """Pair each of the first prompts' first sample with its nearest training image."""
    samples, nearest, copies = (load_array(probe, n) for n in ("samples", "nearest", "copies"))
    places = range(0, len(samples), len(samples) // num_prompts)[:num_shown]
    return [
        {"image": _jpeg(samples[n]), "nearest": _jpeg(nearest[n]), "is_copy": copies[n]}
        for n in places
    ]


def _chart(
    choice: Choice,
    title: str,
    meaning: str,
    values: Sequence[float],
    format: str,
    always_shown: Sequence[float] = (),
) -> dict[str, Any]:
    """Lay out a curve. Checkpoints are a constant ratio apart, so even spaces are a log scale."""
    extent = [each for each in [*values, *always_shown] if math.isfinite(each)]
    least, most = min(extent), max(extent)
    places = np.linspace(_LEFT + 8, _RIGHT, len(values))
    heights = np.interp(np.nan_to_num(values, nan=most), [least, most], [_BOTTOM, _TOP])
    points = [
        {"x": f"{x:.1f}", "y": f"{y:.1f}", "step": step, "value": f"{value:{format}}"}
        for x, y, step, value in zip(places, heights, [0, *choice.steps], values, strict=True)
    ]
    ticks = {_TOP: f"{most:{format}}", _BOTTOM: f"{least:{format}}"}
    return {"title": title, "meaning": meaning, "points": points, "ticks": ticks}


def _jpeg(pixels: np.ndarray) -> str:
    image = to_pillow(np.array(pixels))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return jpeg_url(image, quality=85, subsampling=0)
