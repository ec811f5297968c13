"""From what the user typed to lists of files: folders, zips, globs, brace ranges and pipes."""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, urljoin

from braceexpand import braceexpand
from fsspec.utils import glob_translate

from infra import storage
from infra.errors import UserError
from infra.storage import fetch, folders
from infra.storage.folders import Entry
from tasks.data.scratch import printable
from tasks.data.sources.base import IMAGE_SUFFIXES, MISSING, Reject, SourceFile
from tasks.data.sources.catalog import Catalog

DATASETS = ("cifar10", "cifar10:test", "fashion-mnist", "fashion-mnist:test")
DATASET_PREFIX = "dataset:"
DATASET_SUFFIX = ".dataset"

_MAX_EXPANSION = 1_000_000
_MAGIC = re.compile(r"[*?\[]")
_PIPE_SUFFIX = re.compile(r"\.(tar|tgz|tfrecords?)\b", re.IGNORECASE)
_ROW_PROTOCOLS = ("file", "gs", "gcs", "s3", "az", "abfs", "hf")


def expand(source: str | Sequence[str]) -> list[str]:
    """The entries of a source, each absolute, after lists and braces are expanded."""
    entries: list[str] = []
    for text in [source] if isinstance(source, str) else source:
        for piece in [text] if _exists_here(text) else filter(None, text.split("::")):
            entries += map(_absolute, [piece] if _exists_here(piece) else _braces(piece.strip()))
    if not entries:
        raise UserError("The data source is empty. Name a folder, a file or a glob.")
    return list(dict.fromkeys(entries))


@dataclass
class Source:
    """One listing for each folder, zip or glob, and one for each kind of single file."""

    listings: list["Listing"] = field(default_factory=list)
    missing: list[Reject] = field(default_factory=list)


def list_source(
    catalog: Catalog,
    entries: list[str],
    parts: Iterator[int],
    *,
    allow_pipe: bool,
    version: str = "",
    skip: Collection[str] = (),
) -> Source:
    """List what `expand` gave. `parts` numbers the listings; `skip` are folders to leave out."""
    source = Source()
    unlisted = [each for each in entries if each.startswith((fetch.PIPE, DATASET_PREFIX))]
    paths = [each for each in entries if not each.startswith((fetch.PIPE, DATASET_PREFIX))]
    _check_pipes(unlisted, allow_pipe)
    described = fetch.concurrently(
        lambda path: None if "://" in path and _is_glob(path) else folders.describe(path), paths
    )
    found = dict(zip(paths, described, strict=True))
    root = _common_folder([_folder_of(path, entry) for path, entry in found.items()])
    by_kind: dict[str, Listing] = {}

    def listing_for(kind: str, label: str) -> Listing:
        if kind not in by_kind:
            by_kind[kind] = Listing(catalog, next(parts), root, label, version)
            source.listings.append(by_kind[kind])
        return by_kind[kind]

    for path, entry in found.items():
        if entry is None:
            if not (_is_glob(path) and _add_glob(listing_for(path, path), path, skip)):
                source.missing.append(Reject(_name(path, root), MISSING, "there is no such file"))
        elif entry.is_folder:
            part = listing_for(path, path).part
            walked = folders.walk(path, skip=skip)
            catalog.add((part, Entry(posixpath.join(path, e.path), *e[1:])) for e in walked)
        elif path.lower().endswith(".zip"):
            catalog.add([(None, entry._replace(path=path))])
            catalog.mount(path, listing_for(path, path).part)
        else:
            suffix = posixpath.splitext(_without_query(path))[1].lower()
            listing = listing_for(suffix if suffix[1:].isalpha() else "", path)
            stamp = entry.stamp + (version if fetch.is_web(path) else "")
            listing.named.append(SourceFile(_name(path, root), path, entry.size, stamp))
            catalog.add([(None, Entry(path, entry.size, stamp))])
    for each in unlisted:
        name = printable(each) + (DATASET_SUFFIX if each.startswith(DATASET_PREFIX) else "")
        file = SourceFile(name, each, None, version)
        listing_for(_suffix_of_unlisted(name), each).named.append(file)
    if not unlisted and len(source.missing) == len(paths):
        raise UserError(_nothing_there(paths))
    return source


@dataclass
class Listing:
    """Files that were named one by one, or a part of the catalog, without litter.

    Suffixes are lower case, and match names in any case. A pipe has the suffix of the file that
    its command names, or else ".tar".
    """

    catalog: Catalog
    part: int
    root: str
    label: str
    version: str
    named: list[SourceFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    captions_from: list[str] = field(default_factory=list)
    """The first few of the `num_caption_files` files that supplied captions."""
    num_caption_files: int = 0

    def files(self, *suffixes: str) -> Iterator[SourceFile]:
        for file in sorted(self.named, key=lambda file: file.name):
            if not suffixes or _kind(file).endswith(suffixes):
                yield file
        for row in self._select("path, size, stamp", suffixes, "ORDER BY path"):
            yield self._file(*row)

    def count(self, *suffixes: str) -> int:
        num_named = sum(not suffixes or _kind(file).endswith(suffixes) for file in self.named)
        return num_named + next(self._select("count(*)", suffixes))[0]

    def beside(self, file: SourceFile, path: str) -> SourceFile | None:
        found = self.candidates(file, path)
        return found[0] if len(found) == 1 else None

    def candidates(self, file: SourceFile, path: str) -> list[SourceFile]:
        """The file at `path` from `file`, or those that differ only in case or an image suffix."""
        target = self._target(file, printable(path))
        if target is None:
            return []
        if fetch.is_web(target) and self.catalog.url(target) == target:
            # Nothing lists the web: whether the file is there shows when it is fetched.
            return [SourceFile(_name(target, self.root), target, None, self.version)]
        return [self._file(*entry[:3]) for entry in self.catalog.find(target)]

    def has_image(self, file: SourceFile, path: str | None = None) -> bool:
        """Whether `path` from `file`, or else the file's own name, leads to an image."""
        path = posixpath.splitext(posixpath.basename(file.name))[0] if path is None else path
        return any(_kind(each).endswith(IMAGE_SUFFIXES) for each in self.candidates(file, path))

    def namesakes(self, path: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[SourceFile]:
        """The files anywhere in the listing with the name in `path`, but for its suffix."""
        rows = self.catalog.namesakes(self.part, path, suffixes == IMAGE_SUFFIXES)
        return [self._file(*row) for row in rows if row[0].lower().endswith(suffixes)]

    def neighbours(self, file: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
        """The first few files in the folder of `file`."""
        names = [name for name in self.children(file, ".") if name.lower().endswith(suffixes)]
        return [each for name in names for each in self.candidates(file, name)]

    def children(self, file: SourceFile, path: str, *, are_folders: bool = False) -> list[str]:
        target = self._target(file, path)
        return [] if target is None else self.catalog.children(target, are_folders=are_folders)

    @functools.cached_property
    def folder_names(self) -> set[str]:
        """Of the folders on the way to any image."""
        return {name for file in self.files(*IMAGE_SUFFIXES) for name in file.folders}

    @functools.cached_property
    def has_unique_names(self) -> bool:
        names = (posixpath.basename(each.name) for each in self.files(*IMAGE_SUFFIXES))
        return all(len(self.namesakes(name)) == 1 for name in names)

    def credit(self, *files: SourceFile) -> None:
        """Record that these files supplied captions."""
        self.num_caption_files += len(files)
        self.captions_from = [*self.captions_from, *(file.name for file in files)][:5]

    def note(self, text: str) -> None:
        """Tell the user of a choice that was made for them, such as a file's encoding."""
        if text not in self.notes and len(self.notes) < 20:
            self.notes.append(text)

    def _target(self, file: SourceFile, path: str) -> str | None:
        if fetch.is_web(path):
            return path
        if "://" in path:
            # A row may name a file in a bucket, but not a command or a chain of file systems.
            protocol = path.partition("://")[0]
            allowed = protocol in _ROW_PROTOCOLS or file.url.startswith(protocol + "://")
            return storage.absolute(path) if allowed and "::" not in path else None
        inside = fetch.split_member(file.url)
        folder = _without_query("/".join(inside) if inside else file.url).rpartition("/")[0]
        if fetch.is_web(folder) and not inside:
            return urljoin(folder + "/", quote(path, safe="/%"))
        return storage.join(folder or "/", path)

    def _select(self, columns: str, suffixes: tuple[str, ...], order: str = "") -> Iterator[tuple]:
        query = f"SELECT {columns} FROM files WHERE part = ?"
        values = []
        if suffixes:
            query += " AND (" + " OR ".join(["substr(lower(path), -?) = ?"] * len(suffixes)) + ")"
            values = [value for each in suffixes for value in (len(each), each)]
            if all("." in each for each in suffixes):  # Then the index can narrow it down.
                query += f" AND suffix IN ({','.join('?' * len(suffixes))})"
                values += [each[each.rfind(".") :] for each in suffixes]
        return self.catalog.db.execute(f"{query} {order}", [self.part, *values])

    def _file(self, path: str, size: int | None, stamp: str) -> SourceFile:
        return SourceFile(_name(path, self.root), self.catalog.url(path), size, stamp)


def _kind(file: SourceFile) -> str:
    """The text whose end says what kind of file this is."""
    if file.url.startswith(fetch.PIPE):
        return _suffix_of_unlisted(file.name)
    return "/" + file.name.lower()


def _suffix_of_unlisted(name: str) -> str:
    if name.startswith(DATASET_PREFIX):
        return DATASET_SUFFIX
    return "." + (_PIPE_SUFFIX.findall(name) or ["tar"])[-1].lower()


def _name(path: str, root: str) -> str:
    if root and path.startswith(prefix := root.rstrip("/") + "/"):
        return _without_query(path)[len(prefix) :] if fetch.is_web(root) else path[len(prefix) :]
    return path


def _without_query(url: str) -> str:
    return url.partition("?")[0] if fetch.is_web(url) else url


def _exists_here(text: str) -> bool:
    """A real name wins over a pattern: folders have brackets and braces in their names."""
    return bool(text) and "://" not in text and os.path.lexists(storage.absolute(text))


def _braces(text: str) -> list[str]:
    try:
        expanded = list(itertools.islice(braceexpand(text, escape=False), _MAX_EXPANSION + 1))
    except ValueError:  # They are not balanced, so they are part of a name.
        return [text]
    if len(expanded) > _MAX_EXPANSION:
        raise UserError(f"{text} names over {_MAX_EXPANSION:,} files. Check its brace range.")
    return expanded


def _absolute(entry: str) -> str:
    if entry.startswith(fetch.PIPE):
        return entry
    if entry.lower() in DATASETS and not _exists_here(entry):
        return DATASET_PREFIX + entry.lower()
    return storage.absolute(entry)


def _check_pipes(entries: list[str], allow_pipe: bool) -> None:
    allowed = allow_pipe or os.environ.get("TESSERA_ALLOW_PIPE") == "1"
    if not allowed and any(each.startswith(fetch.PIPE) for each in entries):
        raise UserError(
            "A pipe: source runs a shell command, so it is accepted only when typed on the "
            "command line, or where TESSERA_ALLOW_PIPE=1 is set."
        )


def _is_glob(path: str) -> bool:
    return not fetch.is_web(path) and _MAGIC.search(path) is not None


def _folder_of(path: str, entry: Entry | None) -> str:
    if entry is None and _is_glob(path):
        return _split_glob(path)[0]
    if entry and (entry.is_folder or path.lower().endswith(".zip")):
        return path
    return _without_query(path).rpartition("/")[0] or "/"


def _common_folder(paths: list[str]) -> str:
    levels = zip(*(path.split("/") for path in paths), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return "/".join(level[0] for level in shared)


def _split_glob(pattern: str) -> tuple[str, str]:
    """The folder to walk, and the pattern below it."""
    names = pattern.split("/")
    first = next(
        place
        for place, name in enumerate(names)
        if _MAGIC.search(name) and not _exists_here("/".join(names[: place + 1]))
    )
    return "/".join(names[:first]) or "/", "/".join(names[first:])


def _add_glob(listing: Listing, pattern: str, skip: Collection[str]) -> bool:
    """Add the files that a glob matches, and say whether there were any."""
    folder, rest = _split_glob(pattern)
    rest = re.sub(r"\*\*(?=[^/])", "**/*", re.sub(r"\*{3,}", "**", rest))  # As in "**.jpg".
    rest = re.sub(r"(?<=[^/])\*\*", "*", rest)
    match = re.compile(glob_translate(rest)).match

    def entries() -> Iterator[tuple[int | None, Entry]]:
        depth = float("inf") if "**" in rest else rest.count("/") + 1
        for path, size, stamp, _ in folders.walk(folder, depth, skip):
            stem, dot, suffix = path.rpartition(".")
            wanted = match(path) or match(stem + dot + suffix.lower())  # *.jpg means *.JPG too.
            yield listing.part if wanted else None, Entry(posixpath.join(folder, path), size, stamp)

    listing.catalog.add(entries())
    return listing.count() > 0


def _nothing_there(paths: list[str]) -> str:
    more = f", nor do the other {len(paths) - 1}" if len(paths) > 1 else ""
    problem = "matches no file" if _is_glob(paths[0]) else "does not exist"
    return (
        f"The data source {paths[0]} {problem}{more}. Name a folder, a file, a quoted glob, "
        f"or one of {', '.join(DATASETS)}."
    )
