"""Whether a new model deserves to be the champion."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from infra import registry
from infra.manifest import Manifest, digest
from infra.registry import CHAMPION, Version
from tasks.bundles import content_digest, select, vae_digest
from tasks.config import DalleSettings, PromoteConfig
from tasks.data.shards import read_index
from tasks.jobs.launch import run_job
from tasks.lineage import Generation, ancestry
from tasks.stage import Context, stage_task
from tasks.stored_models import find_model
from tasks.training.order import Order

_VERSION = 1
_MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str
    champion: Version | None
    """Who held that place when this was decided."""


@stage_task
def judge(
    context: Context,
    sources: dict[str, str],
    metrics: dict[str, float],
    settings: DalleSettings,
    config: PromoteConfig,
) -> Verdict:
    """`sources` has the URIs of the "dalle" and its "tokens"; `metrics` are its evaluation's."""
    champion = registry.holder(context.name, CHAMPION)
    if config.when != "better":
        return Verdict(config.when == "always", f"promote.when is {config.when}.", champion)
    if failures := failed_gates(metrics, config):
        return Verdict(False, " ".join(failures), champion)
    if champion is None:
        return Verdict(True, "It is the first version to pass the gates.", None)
    return Verdict(*_against(champion, context, sources, settings, config), champion)


def failed_gates(metrics: Mapping[str, float], config: PromoteConfig) -> list[str]:
    gates = {"min_caption_gain": 1, "min_psnr": 1, "max_image_loss": -1}
    if metrics["caption_gain"] == 0:  # The held-out pictures share a caption, so it tells nothing.
        del gates["min_caption_gain"]
    failures = []
    for gate, sign in gates.items():
        limit, value = getattr(config, gate), metrics[name := gate.partition("_")[2]]
        if limit is not None and not sign * value > sign * limit:
            side = "above" if sign > 0 else "below"
            failures.append(f"Its {name} of {value:.4g} is not {side} promote.{gate}={limit:g}.")
    return failures


def _against(
    champion: Version,
    context: Context,
    sources: dict[str, str],
    settings: DalleSettings,
    config: PromoteConfig,
) -> tuple[bool, str]:
    dalle, tokens = Manifest.load(sources["dalle"]), Manifest.load(sources["tokens"])
    stored, unfair = find_model(champion.uri), f"It cannot be compared fairly with {champion.uri}"
    inputs = {
        "challenger": content_digest(select(dalle.files)),
        "champion": content_digest(stored.files),
    }
    if inputs["challenger"] == inputs["champion"]:
        return True, f"It is {champion.uri} with other sampling settings."
    if content_digest(select(stored.files, "vae")) != vae_digest(dalle):
        return False, f"{unfair}, whose VAE is another, so that their losses mean different things."
    ours, theirs = list(ancestry(dalle.uri)), list(ancestry(champion.uri))
    # An untraceable model from which both descend favours neither.
    unknown = [{each.model for each in line if each.tokens is None} for line in (ours, theirs)]
    if lost := sorted(unknown[0] ^ unknown[1]):
        return False, f"{unfair}: what {lost[0]} was trained on can no longer be found."
    samples = unseen_samples(tokens, ours + theirs)
    if len(samples) < config.min_samples:
        return False, (
            f"{unfair}: {len(samples)} held-out pictures are new to both, and promote.min_samples "
            f"is {config.min_samples}. Hold out more, or add data."
        )
    job = context.job(
        "comparison",
        _VERSION,
        inputs | {"tokens": tokens.key, "samples": digest(samples)},
        settings={},
        sources={
            "challenger": dalle.uri,
            "champion": stored.copy_to(context.root).uri,
            "tokens": tokens.uri,
        },
        config={"stage": dataclasses.asdict(settings), "samples": samples},
    )
    return beats(run_job(job, "Comparing", context)[0].metrics, config.margin, champion)


def beats(figures: Mapping[str, float], margin: float, champion: Version) -> tuple[bool, str]:
    ours, theirs = figures["challenger_loss"], figures["champion_loss"]
    is_better = theirs - ours > (noise := margin * figures["standard_error"])
    how = "better" if is_better else "worse" if ours - theirs > noise else "no different"
    return is_better, (
        f"On {figures['samples']:.0f} pictures that neither trained on, its image loss is "
        f"{ours:.4f} and that of {champion.uri} is {theirs:.4f}. With {noise:.4f} allowed for "
        f"noise, it is {how}."
    )


def unseen_samples(tokens: Manifest, generations: Sequence[Generation]) -> list[list[int]]:
    """The (shard, row) of held-out samples, one for each picture that none of these trained on."""
    sizes = tokens.details["shard_sizes"]["eval"]
    spread = Order(sizes, seed=0)[range(min(_MAX_SAMPLES, sum(sizes)))].tolist()
    pictures = {
        n: _pictures(tokens, f"eval/{n:05}.parquet") for n in {shard for shard, _ in spread}
    }
    unseen = {pictures[shard][row].as_py(): [shard, row] for shard, row in spread}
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
