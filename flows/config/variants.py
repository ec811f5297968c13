"""The runs of a sweep: one config, and every combination of some values."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from flows.config import RunConfig, load_config
from infra.errors import UserError

MAX_RUNS = 64
_SAME_IN_ALL = ("name", "storage", "artifacts", "until", "evaluate", "promote")


@dataclass(frozen=True)
class Variant:
    label: str
    changes: list[str]
    """Its own overrides, each as KEY=VALUE."""
    run: RunConfig


def variants(
    config: str, data: str, name: str, overrides: Sequence[str], vary: Sequence[str]
) -> list[Variant]:
    """List the runs. All are validated, so a mistake in the last shows before any is trained."""
    axes = [_axis(each) for each in vary]
    keys = [key for key, _ in axes]
    if twice := [key for key, count in Counter(keys).items() if count > 1]:
        raise UserError(f"{twice[0]} is varied twice. Give all its values at once, as KEY=A,B,C.")
    if not 2 <= (count := math.prod(len(values) for _, values in axes)) <= MAX_RUNS:
        raise UserError(
            f"A sweep has 2 to {MAX_RUNS} runs, one for each combination of values, and this would "
            f"have {count:,}. Give --vary values such as dalle.train.lr=1e-3,3e-3."
        )
    ends = [key.rpartition(".")[2] for key in keys]
    short = [end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)]
    found = []
    for values in itertools.product(*(values for _, values in axes)):
        changes = [f"{key}={value}" for key, value in zip(keys, values, strict=True)]
        label = [f"{key}={value}" for key, value in zip(short, values, strict=True)]
        run = load_config(config, data, name, [*overrides, *changes])
        if "evaluate" not in run.stages():
            raise UserError(f"A sweep compares whole models, but until is {run.until}. Remove it.")
        found.append(Variant(" ".join(label), changes, run))
    return found


def _axis(text: str) -> tuple[str, list[str]]:
    """Parse KEY=A,B. The values are read as a YAML list, so they may hold quoted commas."""
    key, equals, values = text.partition("=")
    key = key.strip()
    listed = f"[{values}]"
    try:
        composed = yaml.compose(listed, yaml.SafeLoader)
        nodes = composed.value if equals and composed else []
    except (yaml.YAMLError, RecursionError):
        nodes = []
    if not nodes:
        raise UserError(f"{text!r} should be KEY=A,B, such as dalle.train.lr=1e-3,3e-3.")
    if key.partition(".")[0] in _SAME_IN_ALL:
        raise UserError(f"{key} must be the same in every run of a sweep. Give it with --set.")
    found = [
        node.value
        if isinstance(node, yaml.ScalarNode)
        else listed[node.start_mark.index : node.end_mark.index]
        for node in nodes
    ]
    return key, list(dict.fromkeys(found))
