"""Every file that reading a dataset has seen, in a table, and finding a path among them.

A path here is an absolute URL, in which a zip counts as a folder: `/data/val.zip/val/1.jpg`.
"""

import hashlib
import posixpath
import sqlite3
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator

from infra.errors import UserError
from infra.storage import fetch, folders
from infra.storage.folders import Entry
from tasks.data.scratch import insert, printable
from tasks.data.sources.base import IMAGE_SUFFIXES

_MAX_CHILDREN = 40
_MAX_REMEMBERED_FOLDERS = 10_000

# `files` is what the sources name; a file that a glob passed over has no part.
# `nearby` is the whole content of each folder in which a path was looked for and not found.
_SCHEMA = """
CREATE TABLE files (path TEXT, part INT, suffix TEXT, size INT, stamp TEXT);
CREATE TABLE nearby (folder TEXT, loose TEXT, name TEXT, size INT, stamp TEXT, is_folder INT);
CREATE INDEX nearby_by_name ON nearby (folder, loose);
CREATE TABLE looked (folder TEXT PRIMARY KEY, outside INT);
"""


class Catalog:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.executescript(_SCHEMA)
        self._archives: list[str] = []
        self._sum = 0
        self._has_stems = False

    def add(self, entries: Iterable[tuple[int | None, Entry]]) -> None:
        """Record (part, entry) pairs whose paths are absolute."""

        def rows() -> Iterator[tuple[object, ...]]:
            for part, entry in entries:
                path = printable(entry.path)
                self._count(path, entry.stamp)
                yield path, part, path[path.rfind(".") :].lower(), entry.size, entry.stamp

        insert(self.db, "files", rows())

    def index(self) -> None:
        """Call before looking anything up. An unchanged source never needs to."""
        self.db.execute("CREATE INDEX IF NOT EXISTS files_by_path ON files (path)")
        self.db.execute("CREATE INDEX IF NOT EXISTS files_by_kind ON files (part, suffix)")

    def mount(self, archive: str, part: int | None) -> None:
        """Treat a zip as a folder from here on."""
        try:
            members = fetch.open_archive(archive).infolist()
        except zipfile.BadZipFile as error:
            raise UserError(f"{archive} is cut short or damaged ({error}). Replace it.") from None
        self._archives.append(archive)
        files = (m for m in members if not m.is_dir() and not folders.is_litter(m.filename))
        found = ((f"{archive}/{m.filename}", m.file_size, f"{m.file_size}:{m.CRC}") for m in files)
        rows = ((path, part, path[path.rfind(".") :].lower(), *rest) for path, *rest in found)
        insert(self.db, "files", rows)

    def url(self, path: str) -> str:
        archive = self._archive_of(path)
        return path if archive is None else fetch.member_url(archive, path[len(archive) + 1 :])

    def find(self, path: str) -> list[Entry]:
        """The file at a path, or else those that differ only in case or an image suffix."""
        query = "SELECT size, stamp FROM files WHERE path = ?"
        if row := self.db.execute(query, [path]).fetchone():
            return [Entry(path, *row)]
        return [each for each in self._resolve(path) if not each.is_folder]

    def children(self, path: str, *, are_folders: bool) -> list[str]:
        """The names of the first few folders and zips, or else files, in a folder."""
        rows = self.db.execute(
            "SELECT name FROM nearby WHERE folder = ? AND (is_folder OR name LIKE '%.zip') = ? "
            "ORDER BY loose LIMIT ?",
            [self._folder(path), are_folders, _MAX_CHILDREN],
        )
        return [name for (name,) in rows if not folders.is_litter(name)]

    def namesakes(self, part: int, path: str, are_images: bool) -> list[tuple[str, int, str]]:
        """(path, size, stamp) of files of this name but for its suffix, in like folders if any."""
        if not self._has_stems:  # Most sources never need them.
            self.db.execute("CREATE TABLE stems (part, is_image, stem, parent, path, size, stamp)")
            files = self.db.execute("SELECT part, suffix, path, size, stamp FROM files")
            keyed = (
                (part, suffix in IMAGE_SUFFIXES, *_stem(path[: -len(suffix)]), path, *rest)
                for part, suffix, path, *rest in files
            )
            insert(self.db, "stems", keyed)
            self.db.execute("CREATE INDEX by_stem ON stems (part, is_image, stem, parent)")
            self._has_stems = True
        query = "SELECT path, size, stamp FROM stems WHERE part = ? AND is_image = ? AND stem = ?"
        key = [part, are_images, *_stem(printable(path))]
        alike = self.db.execute(f"{query} AND parent = ?", key).fetchall()
        return sorted(alike or self.db.execute(query, key[:-1]))

    def fingerprint(self) -> str:
        """A digest of every name and stamp that was seen, in whatever order."""
        return f"{self._sum % 2**128:032x}"

    def folders_looked_in(self) -> list[str] | None:
        """Looking in these again repeats `fingerprint`. None if they are too many to keep."""
        query = "SELECT folder FROM looked WHERE outside LIMIT ?"
        found = [each for (each,) in self.db.execute(query, [_MAX_REMEMBERED_FOLDERS + 1])]
        return found if len(found) <= _MAX_REMEMBERED_FOLDERS else None

    def look_in(self, folder: str) -> None:
        if self.db.execute("SELECT 1 FROM looked WHERE folder = ?", [folder]).fetchone():
            return
        in_archive = self._archive_of(folder + "/") is not None
        self.db.execute("INSERT INTO looked VALUES (?, ?)", [folder, not in_archive])

        def rows() -> Iterator[tuple[object, ...]]:
            for entry in self._members(folder) if in_archive else folders.children(folder):
                name = printable(entry.path)
                if not in_archive:
                    self._count(f"{folder}/{name}", entry.stamp)
                yield folder, _loose(name), name, entry.size, entry.stamp, entry.is_folder

        insert(self.db, "nearby", rows())

    def _resolve(self, path: str) -> list[Entry]:
        parent, _, name = path.rpartition("/")
        if not name or parent.endswith(":/") or (folder := self._folder(parent or "/")) is None:
            return []
        rows = self.db.execute(
            "SELECT name, size, stamp, is_folder FROM nearby "
            "WHERE folder = ? AND loose IN (?, ?) ORDER BY name",
            [folder, _loose(name), _fold(name)],
        ).fetchall()
        found = (
            [row for row in rows if row[0] == name]
            or [row for row in rows if _fold(row[0]) == _fold(name)]
            or [row for row in rows if _loose(row[0]) == _fold(name)]
        )
        return [Entry(posixpath.join(folder, row[0]), *row[1:]) for row in found]

    def _folder(self, path: str) -> str | None:
        """The real spelling of a folder's path, once its content is in `nearby`."""
        is_archive = path.lower().endswith(".zip") and path not in self._archives
        if not is_archive:
            self.look_in(path)
            if self.db.execute("SELECT 1 FROM nearby WHERE folder = ?", [path]).fetchone():
                return path
        for entry in self._resolve(path):
            if not entry.is_folder:
                if not is_archive or self._archive_of(entry.path):
                    continue
                if entry.path not in self._archives:
                    self.mount(entry.path, None)
            self.look_in(entry.path)
            return entry.path
        return None

    def _members(self, folder: str) -> Iterator[Entry]:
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

    def _count(self, path: str, stamp: str) -> None:
        self._sum += int.from_bytes(hashlib.sha256(f"{path}\0{stamp}".encode()).digest()[:16])


def _fold(name: str) -> str:
    """A name as Windows and macOS compare it. macOS also stores accents apart from letters."""
    return unicodedata.normalize("NFC", name).casefold()


def _stem(path: str) -> tuple[str, str]:
    """A file's name without an image's suffix, and its folder's name."""
    parent, name = f"/{path}".split("/")[-2:]
    return _loose(name), parent


def _loose(name: str) -> str:
    name = _fold(name)
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
