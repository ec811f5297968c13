"""The flow's side of a comparison: a job for each model, and what they found together."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from infra import storage
from infra.errors import UserError
from infra.images import encode_png
from infra.sheets import side_by_side
from infra.storage.manifest import digest
from infra.tracking import Run
from tasks.artifacts.arrays import load_images
from tasks.artifacts.stored_models import StoredModel
from tasks.data.shards import ShardSet
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.difference import Risks
from tasks.evaluation.held_out.selection import ChosenImages, unseen_images
from tasks.evaluation.held_out.training_history import TrainingHistory, history_of
from tasks.evaluation.measurement import FIRST_LOOK, look_again, measure
from tasks.evaluation.ranking import findings
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import stage_task
from tasks.reporting import publish_image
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
    """Measure and rank models, given by label. Of `train`, only precision and batch matter."""
    shards = ShardSet.open(shards_uri)
    histories = {label: history_of(model.uri, context.root) for label, model in models.items()}
    images = unseen_images(shards, list(histories.values()), config.max_samples)
    if len(images) < 2:
        raise UserError(
            f"Only {len(images)} of the {len(images) + images.num_left_out} held-out images are "
            "new to every model. Add --data SOURCE, with images that none of them was trained on."
        )
    captions = list(dict.fromkeys(images.captions))
    prompts = config.prompts or tuple(sorted(captions[: config.num_prompts]))
    config = dataclasses.replace(config, prompts=prompts)
    measured = [
        measure(label, model, images, train, config, context, FIRST_LOOK.levels)
        for label, model in models.items()
    ]
    blocks = {}
    for each in measured:
        drawn = load_images(each.output, "drawn")
        n = config.samples_per_prompt
        blocks[each.label] = [(text, drawn[k * n : (k + 1) * n]) for k, text in enumerate(prompts)]
    png = encode_png(side_by_side(blocks))
    sheet = storage.join(storage.absolute(out), f"comparison-{digest(png.hex())[:8]}.png")
    storage.write_bytes(sheet, png)
    publish_image("comparison", png, "What each model draws for the same prompts and seed", sheet)

    def record(run: Run) -> None:
        run.file("", "comparison.png", png)
        for number, each in enumerate(measured, 1):
            run.tag(f"model_{number}", each.label)
            run.metrics(f"model_{number}", each.metrics)

    context.tracking.send("comparison", record)
    found = findings(measured, Risks.of(margin))
    if found.is_close:
        found = findings([look_again(each, train, context) for each in measured], Risks.of(margin))
    return {
        "models": [
            {"label": each.label, "model": models[each.label].uri, "metrics": each.metrics}
            for each in measured
        ],
        "data": {
            "source": shards.manifest.details["config"]["source"],
            "images": len(images),
        },
        "best": found.best,
        "findings": found.sentences,
        "notes": list(_notes(models, histories, images)),
        "sheet": sheet,
    }


def _notes(
    models: Mapping[str, StoredModel],
    histories: Mapping[str, TrainingHistory],
    images: ChosenImages,
) -> Iterator[str]:
    for label, history in histories.items():
        if history.unknown or not history.shards:
            yield f"Not all that {label} was trained on is known. It may have seen these."
    if images.num_left_out:
        yield (
            f"{images.num_left_out:,} more images are left out, since a model was trained on them "
            "or on copies of them, or since they are copies of one another."
        )
    size = images.shards.policy.size
    for label, model in models.items():
        if model.policy.size != size:
            yield (
                f"{label} is measured on the images resized from {size} to {model.policy.size} "
                "px, so its PSNR is of other pixels."
            )
