"""Finding the files that a source names: folders, zips, globs, brace ranges and pipes.

`expand` turns what the user typed into absolute entries, and `list_source` turns those into
listings. Each `Listing` is then read by one layout.
"""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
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
from tasks.data.sources.catalog import Catalog, last_suffix, spelled
from tasks.data.sources.tables.known_rows import KnownRows

DATASETS = ("cifar10", "cifar10:test", "fashion-mnist", "fashion-mnist:test")
DATASET_PREFIX = "dataset:"
DATASET_SUFFIX = ".dataset"

_MAX_EXPANSION = 1_000_000
_NAMES_AT_ONCE = 4096
_GLOB_CHARACTER = re.compile(r"[*?\[]")
_PIPE_SUFFIX = re.compile(r"\.(tar|tgz|tfrecords?)\b", re.IGNORECASE)
_ROW_PROTOCOLS = ("file", "gs", "gcs", "s3", "az", "abfs", "hf")


def expand(source: str | Sequence[str]) -> list[str]:
    """Return a source's distinct entries, each absolute, after `::` lists and braces expand."""
    entries: list[str] = []
    for text in [source] if isinstance(source, str) else source:
        pieces = [text] if _exists_here(text) else text.split("::")
        for piece in filter(None, pieces):
            entries += [piece] if _exists_here(piece) else _braces(piece.strip())
    if not entries:
        raise UserError("The data source is empty. Name a folder, a file or a glob.")
    return list(dict.fromkeys(map(_absolute, entries)))


def has_forbidden_pipe(entries: list[str], allow_pipe: bool) -> bool:
    """Return whether an entry is a command that neither the caller nor the environment allows."""
    is_allowed = allow_pipe or os.environ.get("TESSERA_ALLOW_PIPE") == "1"
    return not is_allowed and any(each.startswith(fetch.PIPE) for each in entries)


@dataclass
class Source:
    """A source's listings: one for each folder, zip or glob, and each kind of single file."""

    listings: list["Listing"]
    missing: list[Reject]


def list_source(
    catalog: Catalog,
    entries: list[str],
    parts: Iterator[int],
    *,
    allow_pipe: bool,
    version: str = "",
    skip: Collection[str] = (),
) -> Source:
    """List the entries that `expand` returned, and record their files in the catalog.

    `parts` numbers the listings, and `skip` holds folders to leave out. `version` is the user's
    own stamp for pipes and for files on the web, whose changes no listing shows.
    """
    if has_forbidden_pipe(entries, allow_pipe):
        raise UserError(
            "A pipe: source runs a shell command, so it is accepted only when typed on the "
            "command line, or where TESSERA_ALLOW_PIPE=1 is set."
        )
    unlisted = [each for each in entries if each.startswith((fetch.PIPE, DATASET_PREFIX))]
    paths = [each for each in entries if not each.startswith((fetch.PIPE, DATASET_PREFIX))]
    # A local path that looks like a glob may be a real name, so it is looked up too.
    described = fetch.concurrently(
        lambda path: None if "://" in path and _is_glob(path) else folders.describe(path), paths
    )
    found = dict(zip(paths, described, strict=True))
    root = _common_folder([_folder_of(path, entry) for path, entry in found.items()])
    listings: dict[str, Listing] = {}
    missing = []

    def listing_for(kind: str, label: str, folder: str | None = None) -> Listing:
        if kind not in listings:
            listings[kind] = Listing(catalog, next(parts), root, label, version, folder)
        return listings[kind]

    for path, entry in found.items():
        if entry is None:
            if not (_is_glob(path) and _add_glob(listing_for(path, path), path, skip)):
                missing.append(Reject(_relative_name(path, root), MISSING, "there is no such file"))
        elif entry.is_folder:
            part = listing_for(path, path, path).part
            prefix = posixpath.join(path, "")
            catalog.add(
                (part, prefix + name, size, stamp)
                for name, size, stamp, _ in folders.walk(path, skip=skip)
            )
        elif path.lower().endswith(".zip"):
            catalog.add([(None, path, entry.size, entry.stamp)])
            catalog.mount(path, listing_for(path, path, path).part)
        else:
            # Single files share a listing by suffix. Numbered suffixes all count as one.
            suffix = posixpath.splitext(_without_query(path))[1].lower()
            listing = listing_for(suffix if suffix[1:].isalpha() else "", path)
            stamp = entry.stamp + (version if fetch.is_web(path) else "")
            listing.named.append(
                SourceFile(_relative_name(path, root), printable(path), entry.size, stamp)
            )
            catalog.add([(None, path, entry.size, stamp)])
    for each in unlisted:
        name = printable(each) + (DATASET_SUFFIX if each.startswith(DATASET_PREFIX) else "")
        listing = listing_for(_suffix_of_unlisted(name), each)
        listing.named.append(SourceFile(name, each, None, version))
    if len(missing) == len(entries):
        raise UserError(_nothing_there(paths))
    return Source(list(listings.values()), missing)


@dataclass
class Listing:
    """Files that one layout reads: those of a folder, zip or glob, or those named one by one.

    Hidden files and other litter are left out. Suffixes are given in lower case, and match names in
    any case. A pipe has the suffix of the file that its command names, or else ".tar".
    """

    catalog: Catalog
    part: int
    """The number under which the catalog holds this listing's files."""
    root: str
    """The folder from which the files' names start."""
    label: str
    """What messages call the listing."""
    version: str
    folder: str | None = None
    """The folder or the zip that was walked. Files that were named one by one have none."""
    named: list[SourceFile] = field(default_factory=list)
    """The files that were named one by one."""
    notes: list[str] = field(default_factory=list)
    captions_from: list[str] = field(default_factory=list)
    """The first few of the `num_caption_files` files that supplied captions."""
    num_caption_files: int = 0
    passed_over: dict[str, str] = field(default_factory=dict)
    """For each kind of file that was not used, the report's words on it."""
    known_rows: KnownRows | None = None
    """The rows that its tables need not give, where the reader can do without them."""
    source_number: int = 0
    """Which of the dataset's sources it belongs to. A row is known only within its own."""

    def files(self, *suffixes: str) -> Iterator[SourceFile]:
        """Yield the files with one of these suffixes, or all files, in the order of their names."""
        yield from sorted(self._named(suffixes), key=lambda file: file.name)
        for row in self._select("path, size, stamp", suffixes, in_order=True):
            yield self._file(*row)

    def search(self, pattern: re.Pattern[str], *suffixes: str) -> Iterator[SourceFile]:
        """Yield those of `files` whose `inner_name` has a pattern in it."""
        rows = self._select("path, size, stamp", suffixes)
        likely = sorted(row for row in rows if pattern.search(row[0]))
        files = itertools.chain(self._named(suffixes), itertools.starmap(self._file, likely))
        return (file for file in files if pattern.search(self.inner_name(file)))

    def mentions(self, words: Collection[str]) -> bool:
        """Return whether any file's `inner_name`, in lower case, has one of these words in it."""
        start = len(printable(self.folder or ""))
        paths = (path[start:] for (path,) in self._select("path", ()))
        names = itertools.chain((file.name for file in self.named), paths)
        while text := "\n".join(itertools.islice(names, _NAMES_AT_ONCE)).lower():
            if any(word in text for word in words):
                return True
        return False

    def inner_name(self, file: SourceFile) -> str:
        """Return a file's path without the folders that the user typed to name this listing."""
        if self.folder is None:
            return file.name
        return file.name.removeprefix(self._typed_folders)

    def inner_folder(self, file: SourceFile) -> str:
        """Return the folders of a file's `inner_name`, which are "" at the top."""
        return self.inner_name(file).rpartition("/")[0]

    @functools.cached_property
    def _typed_folders(self) -> str:
        return _relative_name(f"{self.folder}/", self.root)

    def count(self, *suffixes: str) -> int:
        """Count the files with one of these suffixes, or all files."""
        return len(self._named(suffixes)) + next(self._select("count(*)", suffixes))[0]

    def images(self) -> Iterator[SourceFile]:
        """Yield the files that are images by their suffix."""
        return self.files(*IMAGE_SUFFIXES)

    @functools.cached_property
    def num_images(self) -> int:
        return self.count(*IMAGE_SUFFIXES)

    def beside(self, file: SourceFile, path: str) -> SourceFile | None:
        """Return the one file at `path` from the folder of `file`, if there is just one."""
        found = self.candidates(file, path)
        return found[0] if len(found) == 1 else None

    def candidates(self, file: SourceFile, path: str) -> list[SourceFile]:
        """Return the files that `path` may mean, starting from the folder of `file`.

        That is the file of that very name, or else those that differ in case or an image's suffix.
        """
        return self.files_at(self.target(file, path))

    def files_at(self, target: str | None) -> list[SourceFile]:
        """Return the `candidates` for a path that `target` has made absolute."""
        if target is None:
            return []
        if fetch.is_web(target) and self.catalog.url(target) == target:
            # Nothing lists the web: whether the file is there shows when it is fetched.
            return [SourceFile(_relative_name(target, self.root), target, None, self.version)]
        return [self._file(*entry[:3]) for entry in self.catalog.find(target)]

    def named_after(self, file: SourceFile, start: str) -> list[SourceFile]:
        """Return the files beside `file` whose names begin with `start`."""
        entries = self.catalog.starting_with(self.target(file, start) or "\0")
        return [self._file(*entry[:3]) for entry in entries]

    def has_image(self, file: SourceFile, path: str | None = None) -> bool:
        """Return whether `path` from `file`, or else the file's own stem, leads to an image."""
        target = self.target(file, file.stem if path is None else path)
        if path is None and target and self.catalog.lists_image(target):
            return True
        return any(each.has_suffix(*IMAGE_SUFFIXES) for each in self.files_at(target))

    def namesakes(self, path: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[SourceFile]:
        """Return the files anywhere in the listing that have a path's stem and such a suffix."""
        rows = self.catalog.namesakes(self.part, path, suffixes == IMAGE_SUFFIXES)
        return [self._file(*row) for row in rows if row[0].lower().endswith(suffixes)]

    def neighbours(self, file: SourceFile, suffixes: tuple[str, ...]) -> list[SourceFile]:
        """Return the first few files with one of these suffixes in the folder of `file`."""
        names = [name for name in self.children(file, ".") if name.lower().endswith(suffixes)]
        return [each for name in names for each in self.candidates(file, name)]

    def children(self, file: SourceFile, path: str, *, are_folders: bool = False) -> list[str]:
        """Return the names of the first few files, or folders, at `path` from `file`."""
        target = self.target(file, path)
        return [] if target is None else self.catalog.children(target, are_folders=are_folders)

    @functools.cached_property
    def folder_names(self) -> set[str]:
        """The names of the folders on the way to any image, in lower case."""
        return {name for file in self.images() for name in file.folders}

    @functools.cached_property
    def has_unique_names(self) -> bool:
        """Whether no two images share a stem, so that a bare name is enough to find one."""
        return all(len(self.namesakes(each.basename)) == 1 for each in self.images())

    def credit(self, *files: SourceFile) -> None:
        """Record that these files supplied captions."""
        self.num_caption_files += len(files)
        self.captions_from = [*self.captions_from, *(file.name for file in files)][:5]

    def pass_over(self, kind: str, files: Iterable[SourceFile]) -> None:
        """Tell the user how many files of a kind were not used, if there are any."""
        remaining = iter(files)
        if first := next(remaining, None):
            count = 1 + sum(1 for _ in remaining)
            example = first.name if count == 1 else f"such as {first.name}"
            self.passed_over[kind] = f"{kind}: {count:,} ({example})"

    def leave_out(self, kind: str, files: Iterable[SourceFile]) -> None:
        """Pass files over, and take them out of the listing so that no layout meets them."""
        unwanted = dict.fromkeys(files)
        if not unwanted:
            return
        self.pass_over(kind, unwanted)
        self.named[:] = [file for file in self.named if file not in unwanted]
        self.catalog.unlist(self.part, [file.path for file in unwanted])
        for cached in ("num_images", "folder_names", "has_unique_names"):
            vars(self).pop(cached, None)

    def note(self, text: str) -> None:
        """Tell the user of a choice that was made for them, such as a file's encoding."""
        if text not in self.notes and len(self.notes) < 20:
            self.notes.append(text)

    def target(self, file: SourceFile, path: str) -> str | None:
        """Return the absolute form of `path` from `file`, or None if a row may not name it."""
        path = printable(path)
        if fetch.is_web(path):
            return path
        if "://" in path:
            # A row may name a file in a bucket, but not a command or a chain of file systems.
            protocol = path.partition("://")[0]
            allowed = protocol in _ROW_PROTOCOLS or file.url.startswith(protocol + "://")
            return storage.absolute(path) if allowed and "::" not in path else None
        folder = _without_query(file.path).rpartition("/")[0]
        if fetch.is_web(folder) and not fetch.split_member(file.url):
            return urljoin(folder + "/", quote(path, safe="/%"))
        return storage.join(folder or "/", path)

    def _named(self, suffixes: tuple[str, ...]) -> list[SourceFile]:
        return [file for file in self.named if _typed_name(file).endswith(suffixes or "")]

    def _select(
        self, columns: str, suffixes: tuple[str, ...], in_order: bool = False
    ) -> Iterator[tuple]:
        """Query the catalog for this listing's files with one of these suffixes, or for all."""
        conditions = ["part = ?"]
        values: list[object] = [self.part]
        if in_order and self.folder and suffixes == IMAGE_SUFFIXES:
            # Most files are images, and often only the first few are wanted. With the plus, SQLite
            # follows the index of paths, and does not sort them all.
            folder = printable(self.folder).rstrip("/")
            conditions = ["+part = ? AND path > ? AND path < ?"]
            values += [folder + "/", folder + "0"]  # "0" is the character after "/".
        if suffixes and all("." in each for each in suffixes):  # The index can narrow it down.
            conditions.append(f"suffix IN ({','.join('?' for _ in suffixes)})")
            values += map(last_suffix, suffixes)
        if any(each.rfind(".") != 0 for each in suffixes):  # Such as ".csv.gz". LIKE ignores case.
            conditions.append("(" + " OR ".join("path LIKE ?" for _ in suffixes) + ")")
            values += (f"%{each}" for each in suffixes)
        order = "ORDER BY path" if in_order else ""
        query = f"SELECT {columns} FROM files WHERE {' AND '.join(conditions)} {order}"
        return self.catalog.db.execute(query, values)

    def _file(self, path: str, size: int | None, stamp: str) -> SourceFile:
        return SourceFile(_relative_name(path, self.root), self.catalog.url(path), size, stamp)


def _typed_name(file: SourceFile) -> str:
    """Return a text in lower case whose end says what kind of file this is, even for a pipe."""
    if file.url.startswith(fetch.PIPE):
        return _suffix_of_unlisted(file.name)
    return "/" + file.name.lower()


def _suffix_of_unlisted(name: str) -> str:
    """Return the suffix that a named dataset or a pipe is taken to have."""
    if name.startswith(DATASET_PREFIX):
        return DATASET_SUFFIX
    return "." + (_PIPE_SUFFIX.findall(name) or ["tar"])[-1].lower()


def _relative_name(path: str, root: str) -> str:
    """Return a path's name from the source's folder, or the whole path if it lies elsewhere."""
    path = spelled(printable(path))
    prefix = spelled(printable(root)).rstrip("/") + "/"
    if root and path.startswith(prefix):
        return (_without_query(path) if fetch.is_web(root) else path).removeprefix(prefix)
    return path


def _without_query(url: str) -> str:
    return url.partition("?")[0] if fetch.is_web(url) else url


def _exists_here(text: str) -> bool:
    """Return whether a text is a local path. Real names may have brackets and braces in them."""
    return bool(text) and "://" not in text and os.path.lexists(storage.absolute(text))


def _braces(text: str) -> list[str]:
    """Expand ranges and lists in braces, such as `{000..127}.tar`."""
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


def _is_glob(path: str) -> bool:
    return not fetch.is_web(path) and _GLOB_CHARACTER.search(path) is not None


def _folder_of(path: str, entry: Entry | None) -> str:
    """Return the folder that an entry is, or else the one that it lies in."""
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
    """Split a glob into the folder to walk and the pattern below that folder."""
    names = pattern.split("/")
    first = next(
        place
        for place, name in enumerate(names)
        if _GLOB_CHARACTER.search(name) and not _exists_here("/".join(names[: place + 1]))
    )
    return "/".join(names[:first]) or "/", "/".join(names[first:])


def _add_glob(listing: Listing, pattern: str, skip: Collection[str]) -> bool:
    """Add the files that a glob matches to a listing, and return whether there were any."""
    folder, rest = _split_glob(pattern)
    listing.folder = folder
    # fsspec accepts `**` only as a whole part of a path, and people also type "**.jpg" and "a**".
    rest = re.sub(r"\*{3,}", "**", rest)
    rest = re.sub(r"\*\*(?=[^/])", "**/*", rest)
    rest = re.sub(r"(?<=[^/])\*\*", "*", rest)
    match = re.compile(glob_translate(rest)).match

    def entries() -> Iterator[tuple[int | None, str, int | None, str]]:
        depth = float("inf") if "**" in rest else rest.count("/") + 1
        for path, size, stamp, _ in folders.walk(folder, depth, skip):
            stem, dot, suffix = path.rpartition(".")
            wanted = match(path) or match(stem + dot + suffix.lower())  # *.jpg means *.JPG too.
            yield listing.part if wanted else None, posixpath.join(folder, path), size, stamp

    listing.catalog.add(entries())
    return listing.count() > 0


def _nothing_there(paths: list[str]) -> str:
    more = f", nor do the other {len(paths) - 1}" if len(paths) > 1 else ""
    problem = "matches no file" if _is_glob(paths[0]) else "does not exist"
    return (
        f"The data source {paths[0]} {problem}{more}. Name a folder, a file, a quoted glob, "
        f"or one of {', '.join(DATASETS)}."
    )
