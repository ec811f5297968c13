"""Asking the champion whether new images fit their captions, before any training is paid for.

An image fits if the champion's loss on it is lower with its own caption than with another. With
wrong captions that holds for half of the images. The champion cannot judge a caption that it has
not learned, so a new class, or a new style under new words, is left out.
"""

from collections.abc import Callable, Container, Sequence

import numpy as np

from infra.errors import UserError
from infra.images import encode_png
from infra.sheets import contact_sheet
from infra.storage.manifest import digest
from infra.tracking.registry import Version
from tasks.artifacts.captions import words_of
from tasks.artifacts.stored_models import find_model
from tasks.data.shards import ShardSet, read_images
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.held_out.matching import IndexEntry, about, counterparts, entries
from tasks.evaluation.held_out.selection import ChosenImages
from tasks.evaluation.measurement import FIRST_LOOK, measure
from tasks.evaluation.metrics.paired import standard_error
from tasks.jobs.launch import Context
from tasks.jobs.stage_tasks import stage_task
from tasks.reporting import publish_image, say
from tasks.training.config import TrainConfig

_MOST_SCORED = 128
_FEWEST_SCORED = 20
_IMAGES_READ = 20_000
_MARGIN = 3
"""In standard errors. A false alarm costs a night, and a miss is still caught by promotion."""
_NUM_NAMED = 5
_NUM_SHOWN = 12


@stage_task
def check_captions(
    context: Context,
    champion: Version,
    datasets: tuple[ShardSet, ShardSet],
    train: TrainConfig,
    limit: float,
) -> None:
    """Raise if more than this share of the images that are new since the champion's do not fit."""
    before, now = datasets
    model = find_model(champion.uri)
    old = _sample(before, "train")
    is_known = _knowledge([caption for each in old for caption in each.captions])
    new = [each for each in _new_images(before, now) if is_known(each.captions[0])]
    usual = [each for each in _sample(before, "eval") if is_known(each.captions[0])]
    others = [each.captions[0] for each in old]
    if min(len(new), len(usual)) < _FEWEST_SCORED or len(set(others)) < 2:
        return

    def gains(shards: ShardSet, chosen: list[IndexEntry]) -> np.ndarray:
        """Return the share by which another caption raises each image's loss."""
        wrong = [each._replace(captions=[_another(each, others)]) for each in chosen]
        config = EvaluateConfig(task_samples=0)
        images = ChosenImages(shards, chosen + wrong)
        found = measure(champion.uri, model, images, train, config, context, FIRST_LOOK.levels)
        with_own, with_wrong = np.split(found.losses.values, 2)
        return with_wrong / with_own - 1

    # The mean of the signs is 0 by chance, and 1 if every image fits.
    expected = np.sign(gains(before, usual[:_MOST_SCORED]))
    if not expected.mean() > _MARGIN * standard_error(expected):
        return  # The champion cannot tell captions apart.
    scored = new[:_MOST_SCORED]
    found = gains(now, scored)
    signs = np.sign(found)
    misfit = min(1, 1 - signs.mean() / expected.mean())
    noise = _MARGIN * np.hypot(standard_error(signs), standard_error(expected))
    figures = (
        f"{champion.uri} prefers an image's own caption to another for {(found > 0).mean():.0%} of "
        f"{len(scored)} new images, and for {(expected > 0).mean():.0%} of its held-out ones."
    )
    if misfit <= limit or expected.mean() - signs.mean() <= noise:
        say(figures)
        return

    worst = [scored[place] for place in np.argsort(found)[:_NUM_SHOWN]]
    shards = now.shards("train")
    rows = [(each.captions[0], [*read_images(shards[each.shard], [each.row])]) for each in worst]
    description = "The new images that fit their captions least"
    publish_image("misfits", encode_png(contact_sheet(rows, columns=4)), description)
    lines = [
        f"The new images do not fit their captions. {figures} So about {misfit:.0%} of their "
        f"captions seem wrong, and the limit is promote.max_misfit={limit:g}. These fit least:",
        *(f"  {each.origin}: {each.captions[0]}" for each in worst[:_NUM_NAMED]),
        "Nothing was trained. Check the captions, or the folders that the images were put in. If "
        "they are right, run once with --set promote.accept_data_change=true.",
    ]
    raise UserError("\n".join(lines))


def _sample(shards: ShardSet, split: str, without: Container[str] = ()) -> list[IndexEntry]:
    """Take a fair sample of a split, in a random order, from the indexes with other hashes."""
    read = {
        n: each for n, each in enumerate(shards.shards(split)) if each.index.sha256 not in without
    }
    names = [f"{split}/{number:05}.parquet" for number in read]
    wanted = about(_IMAGES_READ, sum(shard.num_samples for shard in read.values()))
    found = (each for each in entries(shards.manifest, wanted, names) if each.captions)
    return sorted(found, key=lambda each: each.image[::-1])  # Its first digits decide its split.


def _new_images(before: ShardSet, now: ShardSet) -> list[IndexEntry]:
    unchanged = {shard.index.sha256 for shard in before.shards("train")}
    found = _sample(now, "train", unchanged)
    old = counterparts(found, now, before) if found else {}
    return [each for each in found if each.image not in old]


def _knowledge(captions: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether a model that learned from these captions can judge another.

    If they are the names of classes, known words may still name a new class.
    """
    distinct = set(captions)
    if 2 * len(distinct) <= len(captions):
        return distinct.__contains__
    words = set(words_of("\n".join(distinct)))
    return lambda caption: words.issuperset(words_of(caption))


def _another(entry: IndexEntry, captions: Sequence[str]) -> str:
    """Choose a caption that is not the image's own, the same one every night."""
    first = int(digest(entry.image), 16) % len(captions)
    turned = (captions[(first + step) % len(captions)] for step in range(len(captions)))
    return next((each for each in turned if each not in entry.captions), entry.captions[0])
