"""Comparing a run's data with the champion's, before any training is paid for."""

from collections.abc import Iterator
from typing import NamedTuple

from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import registry
from tasks.artifacts.kinds import source
from tasks.artifacts.lineage import ancestry
from tasks.data.shards import ShardSet
from tasks.evaluation.held_out.matching import about, counterparts, entries
from tasks.evaluation.promotion.config import PromoteConfig
from tasks.reporting import say, warn

_IMAGES_FOLLOWED = 20_000


class Change(NamedTuple):
    limit: str
    """The setting under `promote` that bounds `amount`."""
    amount: float
    sentence: str


def check_data(
    name: str, data: ShardSet, config: PromoteConfig, root: str, may_stop: bool
) -> tuple[registry.Version, ShardSet] | None:
    """Say how the data differ from the champion's, and raise if that is beyond a limit.

    Return the champion and its data, if they were compared.
    """
    if config.when != "better":
        return None
    if config.accept_data_change:
        warn(
            "promote.accept_data_change is set, so nothing guards against broken data. Unset it "
            "once a version of the new data is the champion."
        )
        return None
    unchecked = "The data were not compared with the champion's"
    try:
        champion = registry.holder(name, registry.CHAMPION)
    except Exception as error:  # Training goes on while MLflow is away, and promotion checks again.
        warn(f"{unchecked}. {error}")
        return None
    if champion is None:
        return None
    tokens = next(ancestry(champion.uri, root)).tokens
    if (before := tokens and source(tokens, "shards")) is None:
        warn(f"{unchecked}, which can no longer be found.")
        return None
    if (ids := _image_ids(before)) != _image_ids(data.manifest):
        warn(
            f"The champion, {champion.uri}, has data.image_ids={ids} and this run does not. Most "
            "of what it holds out is therefore in the champion's training data, and cannot be "
            f"used to compare the two. To keep the split, add --set data.image_ids={ids}"
        )
    changes = [each for each in data_changes(ShardSet(before), data) if each.amount > 0]
    beyond = [
        f"  {each.sentence} The limit is promote.{each.limit}={limit:g}."
        for each in changes
        if (limit := getattr(config, each.limit)) is not None and each.amount > limit
    ]
    if beyond and may_stop:
        first = f"The data differ too much from those of the champion, {champion.uri}:"
        last = (
            "Nothing was trained. Check that the source is complete. If the change is deliberate, "
            "run once with --set promote.accept_data_change=true. For a separate model, give "
            "another --name."
        )
        raise UserError("\n".join([first, *beyond, last]))
    if changes:
        summary = " ".join([f"Since {champion.uri}:", *(each.sentence for each in changes)])
        tell = warn if beyond else say
        tell(summary)
    return champion, ShardSet(before)


def _image_ids(data: Manifest) -> str:
    shards = source(data, "shards") or data  # Curated data have the ids of their shards.
    return str(shards.settings.get("image_ids", "resized"))


def data_changes(before: ShardSet, now: ShardSet) -> Iterator[Change]:
    if before.captions_digest == now.captions_digest:
        return
    counts = before.manifest.metrics, now.manifest.metrics
    old, new = (each["pictures"] for each in counts)
    span = f"from {old:,.0f} to {new:,.0f}"
    yield Change("max_shrink", (old - new) / old, f"The number of images fell {span}.")
    yield Change("max_growth", (new - old) / old, f"The number of images rose {span}.")

    followed = list(entries(before.manifest, about(_IMAGES_FOLLOWED, int(old))))
    found = counterparts(followed, before, now)
    removed = {each.image: each for each in followed if each.image not in found}
    recaptioned = {
        each.image: each
        for each in followed
        if each.image in found
        and set(each.captions).difference(*(same.captions for same in found[each.image]))
    }
    for limit, which, how in [
        ("max_removed", removed, "were removed or replaced"),
        ("max_recaptioned", recaptioned, "were recaptioned"),
    ]:
        if which:
            share = len(which) / (len(found) + len(removed))
            example = next(iter(which.values()))
            sentence = f"{_percent(share)} of its images {how}, such as {example.origin}."
            yield Change(limit, share, sentence)

    old, new = (each["rejected"] / each["read"] for each in counts)
    sentence = f"Rejected rows rose from {_percent(old)} to {_percent(new)}."
    yield Change("max_reject_rise", new - old, sentence)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
