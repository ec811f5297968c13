"""Recognising a source's own split in names such as `train/`, `val2017/` and `test-00000.parquet`.

One name proves nothing, since `train` may be a class. There is a split only where a name for
training has a counterpart for held-out data: one at the same depth, with the same other words.
"""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tasks.data.sources.base import words_of

_IS_HELD_OUT = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), False),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), True),
    **dict.fromkeys(("test", "testing", "holdout"), True),
}


class Claim(NamedTuple):
    """One name's hint that what lies under it is on one side of a split."""

    family: tuple[object, ...]
    """What the name has in common with its counterparts."""
    is_held_out: bool


Hints = tuple[Claim, ...]
"""All the claims that bear on one image, the weightiest first."""


@functools.lru_cache(maxsize=4096)
def claims(path: str, kind: str = "path") -> tuple[Claim, ...]:
    """Return the claims of a path's names, the outermost first. Those of one `kind` can pair."""
    found = []
    for depth, name in enumerate(path.split("/")):
        words = words_of(name)
        sides = {_IS_HELD_OUT[word] for word in words if word in _IS_HELD_OUT}
        if len(sides) == 1:
            others = (word for word in words if word not in _IS_HELD_OUT)
            found.append(Claim((kind, depth, *others), sides.pop()))
    return tuple(found)


def sides(hints: Collection[Hints]) -> dict[Hints, bool]:
    """Say for each run of claims whether it is held out, by its first that has a counterpart."""
    every = {claim for each in hints for claim in each}
    paired = {claim for claim in every if Claim(claim.family, not claim.is_held_out) in every}
    firsts = {each: next((claim for claim in each if claim in paired), None) for each in hints}
    return {each: first.is_held_out for each, first in firsts.items() if first}


def sides_of_class_folders(paths: Iterable[str]) -> dict[str, str]:
    """Give "train" or "test" for each folder of images that lies in a split.

    Here `train` and `test` are classes if they hold images themselves, beside other such folders.
    """
    hints = {path: claims(path) for path in paths}
    parents_of_classes = {
        path.rpartition("/")[0] for path in hints if path and not claims(path.rpartition("/")[2])
    }
    for path in hints:
        parent = path.rpartition("/")[0]
        if parent in parents_of_classes:
            hints[path] = claims(parent)
    found = sides(hints.values())
    return {
        path: "test" if found[each] else "train" for path, each in hints.items() if each in found
    }
