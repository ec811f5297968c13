"""Nights of retraining at the defaults, and how often promotion is right on their real losses.

    python -m benchmarks.promotion TRAIN TEST FOLDER

Both sources are folders with a `captions.jsonl`. The recipe `flow` starts on 1,500 images of TRAIN,
and gets 400 more each night. On one night their captions are wrong, and on the next they are
mended. Every version is then measured on TEST, which had no part in any decision. The error rates
come from resampling those losses, for the two successive versions that differ most noisily.
"""

import json
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from flows.config import load_config
from flows.execution.context import open_context
from flows.pipeline import pipeline
from infra.errors import UserError
from infra.services.embedded import prefect_api
from tasks.artifacts.stored_models import find_model
from tasks.data.ingest.sharding import shard_dataset
from tasks.data.shards import ShardSet
from tasks.evaluation.config import EvaluateConfig
from tasks.evaluation.difference import Risks
from tasks.evaluation.held_out.selection import unseen_images
from tasks.evaluation.held_out.training_history import history_of
from tasks.evaluation.measurement import FIRST_LOOK, SECOND_LOOK, measure
from tasks.evaluation.metrics.paired import Scores
from tasks.evaluation.pairing import loss_difference

_FIRST, _NIGHTLY = 1500, 400
_NIGHTS = ("first", "more", "more", "wrong", "mended", "more")
_TRIALS = 2000
_MONTH = 30
_NAME = "nights"

Losses = dict[int, np.ndarray]
"""A model's loss on each image, by the number of noise levels."""


def nights(train: Path, listing: Path) -> Iterator[dict[str, Any]]:
    rows = [json.loads(line) for line in (train / "captions.jsonl").read_text().splitlines()]
    random = Random(0)
    random.shuffle(rows)
    count = _FIRST
    for night in _NIGHTS:
        count += _NIGHTLY if night in ("more", "wrong") else 0
        captions = [row["caption"] for row in rows[:count]]
        if night == "wrong":
            captions[-_NIGHTLY:] = random.sample(captions[-_NIGHTLY:], _NIGHTLY)
        with listing.open("w") as file:
            for row, caption in zip(rows, captions, strict=False):
                own = {"image_path": str(train / row["image_path"]), "caption": caption}
                print(json.dumps(own), file=file)
        found: dict[str, Any] = {"night": night, "images": count}
        try:
            result = pipeline("flow", str(listing), _NAME, ["dalle.init=champion"])
        except UserError as error:
            yield found | {"stopped": str(error)}
        else:
            found["held_out"] = result["stages"]["shard"]["metrics"]["num_eval"]
            yield found | {name: result[name] for name in ("model", "promoted", "reason")}


def losses_on(test: str, models: list[str]) -> list[Losses]:
    run = load_config("flow", test, _NAME, [f"data.eval_source={test}"])
    shards = ShardSet(shard_dataset(run.data, run.root)[0])
    images = unseen_images(shards, [history_of(each, run.root) for each in models])
    config = EvaluateConfig(task_samples=0)
    with open_context(run, shards, f"{_NAME}-test") as context:
        return [
            {
                levels: measure(
                    uri, find_model(uri), images, run.dalle.train, config, context, levels
                ).losses.values
                for levels in (FIRST_LOOK.levels, SECOND_LOOK.levels)
            }
            for uri in models
        ]


def is_promoted(ours: Losses, theirs: Losses, chosen: np.ndarray, num_tries: int) -> bool:
    for levels in ours:
        new, old = (Scores(each[levels][chosen], np.zeros(len(chosen))) for each in (ours, theirs))
        outcome = loss_difference(new, old, Risks.of(2, num_tries), levels).outcome
        if outcome in ("better", "worse"):
            break
    return outcome == "better"


def error_rates(ours: Losses, theirs: Losses, num_held_out: int) -> dict[str, float]:
    """Scale our losses to be as much better as is wanted, and draw held-out sets from them."""
    rng = np.random.default_rng(0)

    def promoted(gain: float, num_tries: int, trials: int = _TRIALS) -> np.ndarray:
        scaled = {n: own * (1 - gain) * theirs[n].mean() / own.mean() for n, own in ours.items()}
        draws = rng.integers(len(ours[FIRST_LOOK.levels]), size=(trials, num_held_out))
        return np.array([is_promoted(scaled, theirs, each, num_tries) for each in draws])

    # Each night has images of its own here, which gives chance more tries than it really has.
    month = [promoted(0, num_tries, _TRIALS // 2) for num_tries in range(1, _MONTH + 1)]
    return {
        "1% better": promoted(0.01, 1).mean(),
        "1% better, at the thirtieth try": promoted(0.01, _MONTH).mean(),
        "equal": promoted(0, 1).mean(),
        "1% worse": promoted(-0.01, 1).mean(),
        "any of a month of equal ones": np.any(month, 0).mean(),
    }


def main(train: str, test: str, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    models = []
    for night in nights(Path(train).absolute(), Path(folder, "captions.jsonl").absolute()):
        print(json.dumps(night), flush=True)
        models += [night["model"]] if "model" in night else []
    losses = losses_on(test, models)
    finest = [each[SECOND_LOOK.levels] for each in losses]
    means = {uri: round(each.mean(), 5) for uri, each in zip(models, finest, strict=True)}
    spreads = [(after - before).std() / before.mean() for before, after in pairwise(finest)]
    print(json.dumps({"test_images": len(finest[0]), "test_losses": means, "spreads": spreads}))
    theirs, ours = losses[(noisiest := int(np.argmax(spreads))) : noisiest + 2]
    data = load_config("flow").data
    for num_images in (200, _FIRST, 20_000):
        count = data.num_to_hold_out(num_images)
        rates = error_rates(ours, theirs, count)
        print(json.dumps({"images": num_images, "held_out": count} | rates), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    with prefect_api():
        main(*sys.argv[1:])
