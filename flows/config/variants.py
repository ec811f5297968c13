"""The runs of a sweep: one config, and every combination of some values."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from flows.config import RunConfig, documents, load_config, settings
from flows.config.values import QUOTED, read
from infra.errors import UserError

MAX_RUNS = 64
_SAME_IN_ALL = ("name", "storage", "artifacts", "until", "evaluate", "promote")
# This matches quoted text too, so that a comma or a bracket inside it is left alone.
_QUOTED_OR_MARK = re.compile(rf"(?:^|(?<=[,:\[{{]))\s*+(?:{QUOTED})|([\[{{])|([\]}}])|(,)")


@dataclass(frozen=True)
class Variant:
    label: str
    changes: list[str]
    """Its own overrides, each as KEY=VALUE."""
    overrides: list[str]
    """Those that all runs share, and then its own."""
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
    # A varied value takes the place of one that is set, even where two overrides would add up.
    shared = [each for each in overrides if each.strip() and settings.split(each)[0] not in keys]
    found = []
    for values in itertools.product(*(values for _, values in axes)):
        changes = [f"{key}={value}" for key, value in zip(keys, values, strict=True)]
        label = [f"{key}={value}" for key, value in zip(short, values, strict=True)]
        run = load_config(config, data, name, [*shared, *changes])
        if "evaluate" not in run.stages():
            raise UserError(f"A sweep compares whole models, but until is {run.until}. Remove it.")
        found.append(Variant(" ".join(label), changes, [*shared, *changes], run))
    return found


def _axis(text: str) -> tuple[str, list[str]]:
    """Parse KEY=A,B into the key and the values, each as `--set` takes it."""
    key, _, listed = text.partition("=")
    key = key.strip()
    values = _split_at_commas(listed.strip().removesuffix(","))
    if not values or not all(values):
        raise UserError(
            f"{text!r} should be KEY=A,B, such as dalle.train.lr=1e-3,3e-3. Put a value in quotes "
            "if it has a comma or an unpaired bracket."
        )
    if key.partition(".")[0] in _SAME_IN_ALL:
        raise UserError(f"{key} must be the same in every run of a sweep. Give it with --set.")
    return key, list(dict.fromkeys(_unquoted(each, key) for each in values))


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. Unpaired brackets give no values."""
    values = []
    start = 0
    depth = 0
    for match in _QUOTED_OR_MARK.finditer(text):
        opening, closing, comma = match.groups("")
        depth += len(opening) - len(closing)
        if comma and depth == 0:
            values.append(text[start : match.start()].strip())
            start = match.end()
    return [] if depth else [*values, text[start:].strip()]


def _unquoted(value: str, key: str) -> str:
    if not re.fullmatch(QUOTED, value):
        return value
    return read(documents.load_yaml(value, f"The value of {key}", is_file=False), str, key)
