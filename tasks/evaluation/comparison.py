"""The flow's side of a comparison: a job for each model, and what they found together."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from infra import storage
from infra.images import encode_png
from infra.sheets import side_by_side
from infra.storage.manifest import digest
from infra.tracking import Run
from tasks.artifacts.arrays import load_array
from tasks.artifacts.stored_models import StoredModel
from tasks.data.shards import ShardSet
from tasks.evaluation.config import DEFAULT_PROMPTS, EvaluateConfig
from tasks.evaluation.held_out.selection import fair_images
from tasks.evaluation.measurement import HeldOutImages, measure
from tasks.evaluation.ranking import findings
from tasks.jobs.launch import Context
from tasks.reporting import publish_image
from tasks.reporting.stage_tasks import stage_task
from tasks.training.config import TrainConfig


@stage_task
def compare(
    context: Context,
    models: Mapping[str, StoredModel],
    shards_uri: str,
    train: TrainConfig,
    config: EvaluateConfig,
    margin: float,
    out: str,
) -> dict[str, Any]:
    """`models` are by their labels. Of `train`, only the precision and the batch matter."""
    shards = ShardSet.open(shards_uri)
    data = fair_images(shards, {k: each.uri for k, each in models.items()}, config.max_samples)
    chosen = [(each.shard, each.row) for each in data.entries]
    images = HeldOutImages.of(shards, chosen, config.max_samples)
    captions = list(dict.fromkeys(images.captions))
    prompts = config.prompts or tuple(sorted(captions[:DEFAULT_PROMPTS]))
    config = dataclasses.replace(config, prompts=prompts)
    measured = [
        measure(label, model, images, train, config, context) for label, model in models.items()
    ]
    blocks = {}
    for each in measured:
        rows = np.split(load_array(each.output, "drawn"), len(prompts))
        blocks[each.label] = [(prompt, [*row]) for prompt, row in zip(prompts, rows, strict=True)]
    png = encode_png(side_by_side(blocks))
    sheet = storage.join(storage.absolute(out), f"comparison-{digest(png.hex())[:8]}.png")
    storage.write_bytes(sheet, png)
    publish_image("comparison", png, "What each model draws for the same prompts and seed")

    def record(run: Run) -> None:
        run.file("", "comparison.png", png)
        for number, each in enumerate(measured, 1):
            run.tag(f"model_{number}", each.label)
            run.metrics(f"model_{number}", each.metrics)

    context.tracking.send("comparison", record)
    found = findings(measured, margin)
    return {
        "models": [
            {"label": each.label, "model": models[each.label].uri, "metrics": each.metrics}
            for each in measured
        ],
        "data": {
            "source": shards.manifest.details["config"]["source"],
            "images": len(data.entries),
        },
        "best": found.best,
        "findings": found.sentences,
        "notes": data.notes + _size_notes(models, shards),
        "sheet": sheet,
    }


def _size_notes(models: Mapping[str, StoredModel], shards: ShardSet) -> list[str]:
    sizes = {label: each.policy.size for label, each in models.items()}
    return [
        f"{label} is measured on the images resized from {shards.policy.size} to {size} px, so its "
        "PSNR is of other pixels."
        for label, size in sizes.items()
        if size != shards.policy.size
    ]
