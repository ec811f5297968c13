"""Finding the files that the rows of a manifest name.

A path may be a URL, start from the manifest's folder or from one near it, or come from another
machine.
"""

import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tasks.data.config import DataConfig
from tasks.data.sources.base import MISSING, NO_IMAGE, Record, Reject, SourceFile, TableRow
from tasks.data.sources.fields import describe, image_field, to_record
from tasks.data.sources.listing import Listing
from tasks.data.sources.tables import Table

_SAMPLED_ROWS = 50
# Label Studio's addresses of the files in a folder, and of those that were uploaded to it.
_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/\?d=|upload/\d+/)(.+)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def locate_images(
    table: Table, listing: Listing, manifest: SourceFile, config: DataConfig
) -> Iterator[Record | Reject]:
    """Yield a record for each row, with the file that the row's path names.

    Where the listing has `known_rows`, those among them are passed over.
    """
    listing.credit(manifest)
    first = list(itertools.islice(table, _SAMPLED_ROWS))
    sampled = [row[1] for row in first if not isinstance(row, Reject)]
    # The first rows show how paths are written and which folder they start from.
    base = _base_folder(
        listing, manifest, [_path_with_folder(fields, config) for fields in sampled]
    )
    read_path = path_of if base is None else _path_with_folder
    if base is None:
        base = _base_folder(listing, manifest, [path_of(fields, config) for fields in sampled])

    def locate(row: TableRow | Reject, row_hash: int = 0) -> Record | Reject:
        if isinstance(row, Reject):
            return row
        where, fields = row
        path = read_path(fields, config) or path_of(fields, config)
        if not path:
            return Reject(where, NO_IMAGE, f"no field names an image; {describe(fields)}")
        target = listing.target(manifest, (base or "") + path if _is_relative(path) else path)
        found = listing.files_at(target)
        if len(found) == 1 and found[0].path == target:
            return to_record(where, found[0], fields, config, row_hash=row_hash)
        found = found or _find_elsewhere(listing, manifest, base or "", path)
        if not found and base != "" and "/" not in path and listing.has_unique_names:
            found = listing.namesakes(path)  # The images lie in several folders.
        if not found and _is_served(fields, config):  # Only the name is as it was on the disk.
            found = listing.namesakes(path) or listing.namesakes(_UPLOAD_PREFIX.sub("", path))
        if len(found) == 1:
            return to_record(where, found[0], fields, config)
        if found:
            names = " or ".join(file.name for file in found)
            return Reject(where, MISSING, f"{path} could be {names}: give the whole name")
        return Reject(where, MISSING, f"there is no {path[:300]}")

    yield from map(locate, first)
    if listing.known_rows is None:
        yield from map(locate, table)
        return
    # With the settings of captions, which rows are known under, this decides what a row gives.
    context = [
        [listing.source_number, listing.root, listing.folder, listing.version],
        [manifest.url, manifest.name, table.header, base, read_path is path_of],
        config.has_several_sources,
    ]
    unknown = listing.known_rows.sift(table.raw_rows, context, listing.catalog)
    for place, content, row_hash in unknown:
        if row := table.parse(place, content):
            yield locate(row, row_hash)


def path_of(fields: dict[str, Any], config: DataConfig) -> str:
    """Return the path or URL of a row's image, with forward slashes, or "" if it has none."""
    value = fields.get(image_field(fields, config) or "")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict):  # Hugging Face stores an image as {"bytes": ..., "path": ...}.
        value = value.get("path")
    if isinstance(value, bool) or not isinstance(value, str | int):
        return ""
    path = str(value).strip()
    if "#" in path:  # As in Flickr's `a.jpg#0`.
        path = re.sub(r"(\.\w+)#\d+$", r"\1", path)
    if served := _LABEL_STUDIO.fullmatch(path):
        path = unquote(served[1])
    return path if "://" in path else path.replace("\\", "/")


def _path_with_folder(fields: dict[str, Any], config: DataConfig) -> str:
    """Join an image's folder to its name, if a row gives them apart as Karpathy's files do."""
    is_apart = "filepath" in fields and image_field(fields, config) == "filename"
    return f"{fields['filepath']}/{path_of(fields, config)}" if is_apart else ""


def _is_served(fields: dict[str, Any], config: DataConfig) -> bool:
    return bool(_LABEL_STUDIO.fullmatch(str(fields.get(image_field(fields, config) or ""))))


def _is_relative(path: str) -> bool:
    return "://" not in path and not _ABSOLUTE.match(path)


def _find_elsewhere(
    listing: Listing, manifest: SourceFile, base: str, path: str
) -> list[SourceFile]:
    """Return the files that a path may mean if none lies there. A relative one starts at `base`."""
    if "://" in path:
        return []
    if _is_relative(path):
        return listing.candidates(manifest, base + unquote(path))
    # A path from another machine ends as it does here. Its bare name counts only if its folder
    # is the manifest's own, or a missing file could pass for a namesake.
    names = path.split("/")
    tails = ["/".join(names[start:]) for start in range(1, len(names) - 1)]
    if len(names) == 2 or posixpath.dirname(manifest.url).endswith("/" + names[-2]):
        tails.append(names[-1])
    for each in tails:
        if found := listing.candidates(manifest, each):
            return found
    return []


def _base_folder(listing: Listing, manifest: SourceFile, paths: list[str]) -> str | None:
    """Return the folder from which relative paths start, itself relative to the manifest.

    That is "" for the manifest's own folder, and None if no one folder fits best.
    """
    paths = [path for path in paths if path and _is_relative(path)]
    if not paths:
        return None

    def num_found(base: str) -> int:
        return sum(bool(listing.candidates(manifest, base + path)) for path in paths)

    if num_found(""):
        return ""
    # Of folders that hold as many of the paths, prefer one that is named like the manifest, as
    # `val2017` is like `captions_val2017.json`, and then one that is not zipped.
    words = _words(manifest.basename)
    scores = {
        base: (count, len(words & _words(base)), -base.count(".zip"))
        for base in _folders_near(listing, manifest, words)
        if (count := num_found(base))
    }
    best = [base for base, score in scores.items() if score == max(scores.values())]
    if len(best) == 1:
        listing.note(f"The paths in {manifest.name} were read from {best[0]}")
        return best[0]
    if best and num_found(best[0]) == len(paths):
        listing.note(f"The paths in {manifest.name} fit both {best[0]} and {best[1]}. Say which.")
    return None


def _words(name: str) -> set[str]:
    return set(re.split(r"[\W_]+", name.lower()))


def _folders_near(listing: Listing, manifest: SourceFile, words: set[str]) -> Iterator[str]:
    """Yield the manifest's parent folder, and those up to two levels below it or its own."""
    yield "../"
    # Above the source lie other datasets, so only a telling name counts there.
    parent_is_ours = "/" in manifest.name or "annotation" in manifest.url.lower().split("/")[-2]
    for start in ("", "../"):
        for name in listing.children(manifest, start or ".", are_folders=True):
            is_telling = name.lower().removesuffix(".zip") in {"images", *words}
            if not start or parent_is_ours or is_telling:
                folder = f"{start}{name}/"
                yield folder
                inner = listing.children(manifest, folder, are_folders=True)
                yield from (f"{folder}{each}/" for each in inner)
