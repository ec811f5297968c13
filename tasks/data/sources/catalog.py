"""A table of every file that was seen while a dataset was read, and the search for a path in it.

A path here is an absolute URL, in which a zip counts as a folder: `/data/val.zip/val/1.jpg`. The
table is in SQLite, so that memory holds only eight bytes for each file.
"""

import array
import hashlib
import json
import posixpath
import sqlite3
import sys
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator

import numpy as np

from infra.errors import UserError
from infra.storage import fetch, folders
from infra.storage.folders import Entry
from infra.text import readable_name
from tasks.data.scratch import insert, printable
from tasks.data.sources.base import IMAGE_SUFFIXES

_MAX_CHILDREN = 40
_MAX_REMEMBERED_FOLDERS = 10_000

# `files` holds what the sources name. `part` is the number of a file's listing, or NULL for a file
# in none, such as one that a glob passed over.
# `nearby` holds the whole content of each folder in which a path was looked for and not found.
# `looked` names those folders, and `outside` is false for one inside a zip.
# `stems` has the rows of `files` by their names without a suffix. It is filled on first use.
_SCHEMA = """
CREATE TABLE files (path TEXT, part INT, suffix TEXT, size INT, stamp TEXT);
CREATE TABLE nearby (folder TEXT, loose TEXT, name TEXT, size INT, stamp TEXT, is_folder INT);
CREATE INDEX nearby_by_name ON nearby (folder, loose);
CREATE TABLE looked (folder TEXT PRIMARY KEY, outside INT);
CREATE TABLE stems (part, is_image, stem, parent, path, size, stamp);
"""


class Catalog:
    """The files of all the listings of one run, with their sizes and stamps."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.executescript(_SCHEMA)
        self._archives: list[str] = []
        self._hash_sum = 0
        self._file_hashes = array.array("q")
        self._with_stems: set[tuple[int, bool]] = set()

    def add(self, files: Iterable[tuple[int | None, str, int | None, str]]) -> None:
        """Record files, each by the number of its listing, its absolute path, size and stamp."""

        def rows() -> Iterator[tuple[object, ...]]:
            for part, raw_path, size, stamp in files:
                path = printable(raw_path)
                self._add_to_fingerprint(path, stamp)
                yield path, part, last_suffix(path), size, stamp

        insert(self.db, "files", rows())
        self._with_stems.clear()

    def index(self) -> None:
        """Prepare for searches. This is a step of its own, since an unchanged source needs none."""
        self.db.execute("CREATE INDEX IF NOT EXISTS files_by_path ON files (path)")
        self.db.execute("CREATE INDEX IF NOT EXISTS files_by_kind ON files (part, suffix)")

    def mount(self, archive: str, part: int | None) -> None:
        """Record the members of a zip, which counts as a folder from here on."""
        archive = printable(archive)
        try:
            members = fetch.open_archive(archive).infolist()
        except zipfile.BadZipFile as error:
            raise UserError(f"{archive} is cut short or damaged ({error}). Replace it.") from None
        self._archives.append(archive)

        def rows() -> Iterator[tuple[object, ...]]:
            for member in members:
                if not member.is_dir() and folders.is_listed(member.filename):
                    path = f"{archive}/{member.filename}"
                    stamp = f"{member.file_size}:{member.CRC}"
                    self._file_hashes.append(file_hash(path, stamp))
                    yield path, part, last_suffix(path), member.file_size, stamp

        insert(self.db, "files", rows())
        if part is not None:
            self._with_stems.clear()

    def unlist(self, part: int, paths: list[str]) -> None:
        """Take files out of their listing. A row of a table can still name them."""
        query = "UPDATE files SET part = NULL WHERE path = ? AND +part = ?"  # By the path's index.
        self.db.executemany(query, ((path, part) for path in paths))
        if self._with_stems:
            query = "DELETE FROM stems WHERE part = ? AND path IN (SELECT value FROM json_each(?))"
            self.db.execute(query, [part, json.dumps(paths)])

    def url(self, path: str) -> str:
        """Return the URL that opens a path. It differs from the path only inside a zip."""
        archive = self._archive_of(path)
        return path if archive is None else fetch.member_url(archive, path[len(archive) + 1 :])

    def find(self, path: str) -> list[Entry]:
        """Return the file at a path, or else those that differ in case or an image's suffix."""
        query = "SELECT size, stamp FROM files WHERE path = ?"
        if row := self.db.execute(query, [path]).fetchone():
            return [Entry(path, *row)]
        return [each for each in self._resolve(path) if not each.is_folder]

    def lists_image(self, stem: str) -> bool:
        """Return whether a path with an image's suffix added is among the files."""
        query = "SELECT path FROM files WHERE path > ? AND path < ? LIMIT ?"
        paths = self.db.execute(query, [stem + ".", stem + "/", _MAX_CHILDREN])  # "/" follows ".".
        return any(path[len(stem) :].lower() in IMAGE_SUFFIXES for (path,) in paths)

    def starting_with(self, start: str) -> list[Entry]:
        """Return the first few files whose paths begin with a text."""
        query = "SELECT path, size, stamp FROM files WHERE path > ? AND path < ? LIMIT ?"
        end = start + chr(sys.maxunicode)
        return [Entry(*row) for row in self.db.execute(query, [start, end, _MAX_CHILDREN])]

    def children(self, path: str, *, are_folders: bool) -> list[str]:
        """Return the names of the first few folders and zips in a folder, or of its files."""
        rows = self.db.execute(
            "SELECT name FROM nearby WHERE folder = ? AND (is_folder OR name LIKE '%.zip') = ? "
            "ORDER BY loose LIMIT ?",
            [self._real_folder(path), are_folders, _MAX_CHILDREN],
        )
        return [name for (name,) in rows if not folders.is_litter(name)]

    def namesakes(self, part: int, path: str, are_images: bool) -> list[tuple[str, int, str]]:
        """Return the path, size and stamp of a listing's files that share a path's stem.

        If any of them lie in a folder with the name of the path's own, only those are returned.
        """
        if (part, are_images) not in self._with_stems:  # Most sources never need their images'.
            self._add_stems(part, are_images)
        query = "SELECT path, size, stamp FROM stems WHERE part = ? AND is_image = ? AND stem = ?"
        key = [part, are_images, *_stem_and_parent(printable(path))]
        in_like_folders = self.db.execute(f"{query} AND parent = ?", key).fetchall()
        return sorted(in_like_folders or self.db.execute(query, key[:-1]))

    def fingerprint(self) -> str:
        """Return a digest of every name and stamp that was seen, in whatever order."""
        return f"{self._hash_sum % 2**128:032x}"

    def file_hashes(self) -> np.ndarray:
        """Return the sorted `file_hash` of each file that has been seen so far."""
        return np.sort(self._file_hashes)

    def folders_looked_in(self) -> list[str] | None:
        """Return the folders that were searched, or None if they are too many to store.

        A later run that looks in the same folders gets the same `fingerprint` if nothing changed.
        """
        query = "SELECT folder FROM looked WHERE outside LIMIT ?"
        found = [each for (each,) in self.db.execute(query, [_MAX_REMEMBERED_FOLDERS + 1])]
        return found if len(found) <= _MAX_REMEMBERED_FOLDERS else None

    def look_in(self, folder: str) -> None:
        """List a folder into `nearby`, unless that has been done."""
        if self.db.execute("SELECT 1 FROM looked WHERE folder = ?", [folder]).fetchone():
            return
        in_archive = self._archive_of(folder + "/") is not None
        self.db.execute("INSERT INTO looked VALUES (?, ?)", [folder, not in_archive])

        def rows() -> Iterator[tuple[object, ...]]:
            for entry in self._members(folder) if in_archive else folders.children(folder):
                name = printable(entry.path)
                if not in_archive:
                    self._add_to_fingerprint(f"{folder}/{name}", entry.stamp)
                yield folder, _loose_name(name), name, entry.size, entry.stamp, entry.is_folder

        insert(self.db, "nearby", rows())

    def _add_stems(self, part: int, are_images: bool) -> None:
        """Put a listing's images into `stems`, or else its other files."""
        key = [part, are_images]
        self.db.execute("DELETE FROM stems WHERE part = ? AND is_image = ?", key)
        files = self.db.execute(
            "SELECT suffix, path, size, stamp FROM files WHERE part = ? "
            "AND (suffix IN (SELECT value FROM json_each(?3))) = ?2",
            [*key, json.dumps(IMAGE_SUFFIXES)],
        )
        rows = (
            (*key, *_stem_and_parent(path[: -len(suffix)]), path, *rest)
            for suffix, path, *rest in files
        )
        insert(self.db, "stems", rows)
        self.db.execute(
            "CREATE INDEX IF NOT EXISTS by_stem ON stems (part, is_image, stem, parent)"
        )
        self._with_stems.add((part, are_images))

    def _resolve(self, path: str) -> list[Entry]:
        """Return the files and folders that a loosely spelled path may mean."""
        parent, _, name = path.rpartition("/")
        if not name or parent.endswith(":/"):
            return []
        folder = self._real_folder(parent or "/")
        if folder is None:
            return []
        folded = _folded(name)
        rows = self.db.execute(
            "SELECT name, size, stamp, is_folder FROM nearby "
            "WHERE folder = ? AND loose IN (?, ?) ORDER BY name",
            [folder, _loose_name(name), folded],
        ).fetchall()
        # The exact name wins over another case, and that wins over a name with a suffix added.
        found = (
            [row for row in rows if row[0] == name]
            or [row for row in rows if _folded(row[0]) == folded]
            or [row for row in rows if _loose_name(row[0]) == folded]
        )
        return [Entry(posixpath.join(folder, name), *rest) for name, *rest in found]

    def _real_folder(self, path: str) -> str | None:
        """List a folder or a zip into `nearby`, and return its path as it is really spelled."""
        is_new_archive = path.lower().endswith(".zip") and path not in self._archives
        if not is_new_archive:
            self.look_in(path)
            if self.db.execute("SELECT 1 FROM nearby WHERE folder = ?", [path]).fetchone():
                return path
        for entry in self._resolve(path):
            if not entry.is_folder:
                if not is_new_archive or self._archive_of(entry.path):
                    continue
                if entry.path not in self._archives:
                    self.mount(entry.path, None)
            self.look_in(entry.path)
            return entry.path
        return None

    def _members(self, folder: str) -> Iterator[Entry]:
        """Yield the files and folders that lie directly in a folder inside a zip."""
        last = None
        for path, size, stamp in self.db.execute(
            "SELECT path, size, stamp FROM files WHERE path > ? AND path < ? ORDER BY path",
            [folder + "/", folder + "0"],  # "0" is the character after "/".
        ):
            name, slash, _ = path[len(folder) + 1 :].partition("/")
            if name != last:
                yield Entry(name, size, stamp, bool(slash))
            last = name

    def _archive_of(self, path: str) -> str | None:
        return next((each for each in self._archives if path.startswith(each + "/")), None)

    def _add_to_fingerprint(self, path: str, stamp: str) -> None:
        # A sum of hashes does not depend on the order in which folders are listed.
        digest = _digest(path, stamp)
        self._hash_sum += int.from_bytes(digest[:16])
        self._file_hashes.frombytes(digest[:8])


def file_hash(path: str, stamp: str) -> int:
    """Hash a file's path and stamp to an int64."""
    return int.from_bytes(_digest(path, stamp)[:8], sys.byteorder, signed=True)


def _digest(path: str, stamp: str) -> bytes:
    return hashlib.sha256(f"{path}\0{stamp}".encode()).digest()


def last_suffix(path: str) -> str:
    """Return a path's end from its last dot on, in lower case, as the column `suffix` holds it."""
    return path[path.rfind(".") :].lower()


def spelled(path: str) -> str:
    """Return a path as a person would write it, whatever its encoding on the disk."""
    return readable_name(fetch.unescaped(path)) if "\\udc" in path else path


def _folded(name: str) -> str:
    """Return a name as Windows and macOS compare it. macOS stores accents apart from letters."""
    return unicodedata.normalize("NFC", spelled(name)).casefold()


def _stem_and_parent(path: str) -> tuple[str, str]:
    """Return a path's loose name, and the name of its folder."""
    parent, name = f"/{path}".split("/")[-2:]
    return _loose_name(name), _folded(parent)


def _loose_name(name: str) -> str:
    """Return a folded name without an image's suffix, which tables often leave out."""
    name = _folded(name)
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
