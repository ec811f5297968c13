"""From the paths that a manifest's rows give to the files that they mean."""

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from tasks.data.config import DataConfig
from tasks.data.sources.base import MISSING, NO_IMAGE, Listing, Record, Reject, SourceFile
from tasks.data.sources.fields import describe, image_field, to_record
from tasks.data.sources.json_rows import Row

_SAMPLED_ROWS = 50
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def locate_images(
    rows: Iterable[Row | Reject], listing: Listing, manifest: SourceFile, config: DataConfig
) -> Iterator[Record | Reject]:
    """A record for each row, with the file that the row's path names."""
    rows = iter(rows)
    first = list(itertools.islice(rows, _SAMPLED_ROWS))
    paths = [_path(row[1], config) for row in first if not isinstance(row, Reject)]
    base = _base(listing, manifest, [path for path in paths if path and _is_relative(path)])
    for row in itertools.chain(first, rows):
        if isinstance(row, Reject):
            yield row
            continue
        where, fields = row
        if not (path := _path(fields, config)):
            yield Reject(where, NO_IMAGE, f"no field names an image; {describe(fields)}")
        elif len(found := _find(listing, manifest, base, path)) == 1:
            yield to_record(where, found[0], fields, config)
        elif found:
            names = " or ".join(file.name for file in found)
            yield Reject(where, MISSING, f"{path} could be {names}: give the whole name")
        else:
            yield Reject(where, MISSING, f"there is no {path[:300]}")


def _path(fields: dict[str, object], config: DataConfig) -> str:
    value = fields.get(image_field(fields, config) or "")
    if isinstance(value, dict):
        value = value.get("path")
    if isinstance(value, bool) or not isinstance(value, str | int):
        return ""
    path = str(value).strip()
    return path if "://" in path else path.replace("\\", "/")


def _is_relative(path: str) -> bool:
    return "://" not in path and not _ABSOLUTE.match(path)


def _find(listing: Listing, manifest: SourceFile, base: str, path: str) -> list[SourceFile]:
    if "://" in path:
        return listing.candidates(manifest, path)
    if _is_relative(path):
        found = listing.candidates(manifest, base + path)
        return found or listing.candidates(manifest, base + unquote(path))
    # A path from another machine ends as it does here. Its bare name counts only if its folder
    # is the manifest's own, or a missing file could pass for a namesake.
    names = path.split("/")
    tails = ["/".join(names[start:]) for start in range(1, len(names) - 1)]
    if len(names) == 2 or posixpath.dirname(manifest.url).endswith("/" + names[-2]):
        tails.append(names[-1])
    for each in [path, *tails]:
        if found := listing.candidates(manifest, each):
            return found
    return []


def _base(listing: Listing, manifest: SourceFile, paths: list[str]) -> str:
    """The folder that relative paths start from: the manifest's own, or one near it."""

    def hits(base: str) -> int:
        return sum(bool(listing.candidates(manifest, base + path)) for path in paths)

    if not paths or hits(""):
        return ""
    words = set(re.split(r"[\W_]+", posixpath.basename(manifest.name).lower()))
    scores = {
        base: (
            count,
            len(words.intersection(re.split(r"[\W_]+", base.lower()))),
            -base.count(".zip"),
        )
        for base in _folders_near(listing, manifest, words)
        if (count := hits(base))
    }
    best = [base for base, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        listing.note(f"The paths in {manifest.name} fit both {best[0]} and {best[1]}. Say which.")
    if len(best) != 1:
        return ""
    listing.note(f"The paths in {manifest.name} were read from {best[0]}")
    return best[0]


def _folders_near(listing: Listing, manifest: SourceFile, words: set[str]) -> Iterator[str]:
    yield "../"
    # Above the source lie other datasets, so only a telling name counts there.
    parent_is_ours = "/" in manifest.name or "annotation" in manifest.url.lower().split("/")[-2]
    for start in ("", "../"):
        for name in listing.subfolders(manifest, start or "."):
            if (
                not start
                or parent_is_ours
                or name.lower().removesuffix(".zip") in {"images", *words}
            ):
                yield (folder := f"{start}{name}/")
                yield from (f"{folder}{each}/" for each in listing.subfolders(manifest, folder))
