"""Whether a new model deserves to be the champion."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from infra import registry
from infra.manifest import Manifest, digest
from infra.registry import CHAMPION, Version
from models.config import SamplingConfig
from tasks.bundles import content_digest, select, vae_digest
from tasks.config import DalleSettings, EvaluateConfig, PromoteConfig
from tasks.data.shards import read_index
from tasks.jobs.launch import run_job
from tasks.lineage import Generation, ancestry
from tasks.scoring import Scoring
from tasks.stage import Context, stage_task
from tasks.stored_models import find_model
from tasks.training.order import spread

_VERSION = 1
_MAX_SAMPLES = 4096
_GATES = (
    "min_caption_gain",
    "min_psnr",
    "max_image_loss",
    "max_frechet_distance",
    "min_clip_score",
)


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    champion: Version | None
    """Who held that place when this was decided."""


@dataclass(frozen=True)
class Challenger:
    dalle: Manifest
    tokens: Manifest
    metrics: Mapping[str, float]
    """Its evaluation's."""
    settings: DalleSettings
    evaluate: EvaluateConfig
    sampling: SamplingConfig


@stage_task
def judge(context: Context, challenger: Challenger, config: PromoteConfig) -> Verdict:
    champion = registry.holder(context.name, CHAMPION)
    if config.when != "better":
        return Verdict(config.when == "always", f"promote.when is {config.when}.", champion)
    if failures := failed_gates(challenger.metrics, config):
        return Verdict(False, " ".join(failures), champion)
    if champion is None:
        return Verdict(True, "It is the first version to pass the gates.", None)
    return Verdict(*_against(champion, challenger, context, config), champion)


def too_few_to_compare(num_held_out: int, config: PromoteConfig) -> str | None:
    """A warning for before training. Later, a larger share would hold out what was trained on."""
    if config.when != "better" or num_held_out >= config.min_samples:
        return None
    return (
        f"With {num_held_out} pictures held out and promote.min_samples={config.min_samples}, no "
        "version can be compared with a champion. To retrain and promote unattended, raise "
        "data.eval_fraction before the first version is trained."
    )


def failed_gates(metrics: Mapping[str, float], config: PromoteConfig) -> list[str]:
    limits = {name: limit for name in _GATES if (limit := getattr(config, name)) is not None}
    if metrics["caption_gain"] == 0:  # The held-out pictures share a caption, so it tells nothing.
        limits.pop("min_caption_gain", None)
    failures = []
    for gate, limit in limits.items():
        bound, _, name = gate.partition("_")
        value, side = metrics[name], "above" if bound == "min" else "below"
        if not (value > limit if bound == "min" else value < limit):
            failures.append(f"Its {name} of {value:.4g} is not {side} promote.{gate}={limit:g}.")
    return failures


def _against(
    champion: Version, challenger: Challenger, context: Context, config: PromoteConfig
) -> tuple[bool, str]:
    dalle, stored = challenger.dalle, find_model(champion.uri)
    unfair = f"It cannot be compared fairly with {champion.uri}"
    if content_digest(select(dalle.files)) == content_digest(stored.files):
        return True, f"It is {champion.uri} with other sampling settings."
    same_vae = content_digest(select(stored.files, "vae")) == vae_digest(dalle)
    if not same_vae and not challenger.evaluate.features:
        return False, (
            f"{unfair}, whose VAE is another, so that their losses mean different things. With "
            "evaluate.features, their pictures would be compared."
        )
    if not same_vae and stored.describe("vae")["image"] != _image_policy(dalle):
        return False, f"{unfair}, whose pictures have another size, fit or background."
    ours, theirs = list(ancestry(dalle.uri)), list(ancestry(champion.uri))
    # An untraceable model from which both descend favours neither.
    unknown = [{each.model for each in line if each.tokens is None} for line in (ours, theirs)]
    if lost := sorted(unknown[0] ^ unknown[1]):
        return False, f"{unfair}: what {lost[0]} was trained on can no longer be found."
    samples = unseen_samples(challenger.tokens, ours + theirs)
    if len(samples) < config.min_samples:
        return False, (
            f"{unfair}: {len(samples)} held-out pictures are new to both, and promote.min_samples "
            f"is {config.min_samples}. Add data, or decide yourself with `tessera models promote`."
        )
    compare, measure = (_losses, "image loss") if same_vae else (_distances, "kernel distance")
    figures = compare(stored.copy_to(context.root), challenger, samples, context).metrics
    return beats(figures, config.margin, champion, measure)


def _image_policy(dalle: Manifest) -> dict[str, Any]:
    return json.loads(dalle.files["vae.json"].read())["image"]


def _losses(
    champion: Manifest, challenger: Challenger, samples: list[list[int]], context: Context
) -> Manifest:
    models, tokens = {"challenger": challenger.dalle, "champion": champion}, challenger.tokens
    inputs = {name: content_digest(select(each.files)) for name, each in models.items()}
    job = context.job(
        "comparison",
        _VERSION,
        inputs | {"tokens": tokens.key, "samples": digest(samples)},
        settings={},
        sources={name: each.uri for name, each in models.items()} | {"tokens": tokens.uri},
        config={"stage": dataclasses.asdict(challenger.settings), "samples": samples},
    )
    return run_job(job, "Comparing", context)[0]


def _distances(
    champion: Manifest, challenger: Challenger, samples: list[list[int]], context: Context
) -> Manifest:
    """Each draws with the settings that it is registered with."""
    samples = samples[:: math.ceil(len(samples) / challenger.evaluate.scored_samples)]
    scoring = Scoring(context, challenger.settings, challenger.evaluate, challenger.tokens, samples)
    ours = scoring.drawing(challenger.dalle, dataclasses.asdict(challenger.sampling))
    return scoring.score(ours, scoring.drawing(champion, champion.details["sampling"]))[0]


def beats(
    figures: Mapping[str, float], margin: float, champion: Version, measure: str
) -> tuple[bool, str]:
    ours, theirs = figures["challenger_loss"], figures["champion_loss"]
    is_better = theirs - ours > (noise := margin * figures["standard_error"])
    how = "better" if is_better else "worse" if ours - theirs > noise else "no different"
    return is_better, (
        f"On {figures['samples']:.0f} pictures that neither trained on, its {measure} is "
        f"{ours:.4f} and that of {champion.uri} is {theirs:.4f}. With {noise:.4f} allowed for "
        f"noise, it is {how}."
    )


def unseen_samples(tokens: Manifest, generations: Sequence[Generation]) -> list[list[int]]:
    """The (shard, row) of held-out samples, one for each picture that none of these trained on."""
    drawn = spread(tokens.details["shard_sizes"]["eval"], _MAX_SAMPLES).tolist()
    pictures = {n: _pictures(tokens, f"eval/{n:05}.parquet") for n in {shard for shard, _ in drawn}}
    unseen = {pictures[shard][row].as_py(): [shard, row] for shard, row in drawn}
    candidates = pa.array(list(unseen))
    trained = {each.tokens.uri: each.tokens for each in generations if each.tokens}
    indexes = {
        file.sha256: (manifest, name)
        for manifest in trained.values()
        for name, file in manifest.files.items()
        if name.startswith("train/") and name.endswith(".parquet")
    }
    for manifest, name in indexes.values():
        seen = _pictures(manifest, name)
        for picture in seen.filter(pc.is_in(seen, candidates)).to_pylist():
            unseen.pop(picture, None)
    return sorted(unseen.values())


def _pictures(tokens: Manifest, index: str) -> pa.ChunkedArray:
    """A sample's id is its picture's hash, with a number after it for a second copy."""
    return pc.replace_substring_regex(read_index(tokens.files[index])["id"], r"-\d+$", "")
