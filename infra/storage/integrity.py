"""Whether stored files are still what their manifests say, at a cost that suits every rerun.

A file is read only when its stamp (its size and times on a disk, its version in a bucket) is not
the one that it had when this machine last saw it. A file in a bucket that this machine has never
seen is judged by its size, since checking it would mean downloading it. Damage that leaves the
stamp alone shows when the file is read, or in a thorough check.
"""

import collections
import contextlib
import hashlib
import posixpath
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from infra import storage
from infra.errors import InterruptedRunError
from infra.storage import fetch
from infra.storage.manifest import File

_FILES_WORTH_A_LISTING = 32
_TABLE = "CREATE TABLE IF NOT EXISTS files (url TEXT PRIMARY KEY, stamp, sha256)"
_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "created")


class _Stat(NamedTuple):
    size: int
    stamp: str


def damaged(files: Iterable[File], *, thorough: bool = False) -> dict[File, str]:
    """Return the files that are missing or changed, each with its problem.

    With `thorough`, every file is read, whatever its stamp.
    """
    files = list(dict.fromkeys(files))
    stats = _stats({file.url for file in files})
    problems = {}
    hashes: dict[str, Any] = {}  # By URL, the hash of what is there now.
    to_read = {}
    unseen = []
    with _records() as database:
        for file in files:
            stat = stats.get(file.url)
            if stat is None:
                problems[file] = "is missing"
                continue
            if stat.size != file.size:
                problems[file] = f"has {stat.size} bytes instead of {file.size}"
                continue
            seen = database.execute("SELECT stamp, sha256 FROM files WHERE url = ?", [file.url])
            stamp, sha256 = seen.fetchone() or (None, None)
            if stamp == stat.stamp and not thorough:
                hashes[file.url] = sha256
            elif thorough or stamp or storage.is_local(file.url):
                to_read[file.url] = stat.stamp
            else:
                unseen.append((file.url, stat.stamp, file.sha256))
    hashes.update(zip(to_read, fetch.concurrently(_sha256, to_read), strict=True))
    _record("REPLACE", [(url, stamp, hashes[url]) for url, stamp in to_read.items()])
    _record("IGNORE", unseen)
    for file in files:
        if hashes.get(file.url, file.sha256) != file.sha256:
            problems.setdefault(file, "does not match its checksum")
    return problems


def trust(files: Collection[File]) -> None:
    """Note the stamps of files that were just made, so that only a later change has them read."""
    stats = _stats({file.url for file in files})
    _record("IGNORE", [(f.url, stats[f.url].stamp, f.sha256) for f in files if f.url in stats])


@contextlib.contextmanager
def _records() -> Iterator[sqlite3.Connection]:
    """Open the table of each file's stamp when it was last seen, and the hash that it had then."""
    file = storage.home() / "cache" / "checked.db"
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=60)) as database, database:
            database.execute(_TABLE)
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise
        file.unlink(missing_ok=True)
        raise InterruptedRunError(
            f"{file} was damaged and is removed. Run the same again."
        ) from None


def _record(on_conflict: str, rows: list[tuple[str, str, str]]) -> None:
    if rows:
        with _records() as database:
            database.executemany(f"INSERT OR {on_conflict} INTO files VALUES (?, ?, ?)", rows)


def _sha256(url: str) -> str:
    """Hash a stored file. The result is empty for one that has just been deleted."""
    fs, path = storage.filesystem(url)
    with (
        contextlib.suppress(FileNotFoundError),
        storage.attempting("read", url),
        fs.open(path, "rb") as stream,
    ):
        return hashlib.file_digest(stream, "sha256").hexdigest()
    return ""


def _stats(urls: Collection[str]) -> dict[str, _Stat]:
    """Return the size and the stamp of those files that exist.

    In a bucket, one listing answers for up to a thousand files.
    """
    found = {url: _stat(url) for url in urls if storage.is_local(url)}
    by_folder = collections.defaultdict(list)
    for url in set(urls) - found.keys():  # Those of one kind of output lie in ROOT/KIND/KEY/.
        by_folder[posixpath.dirname(posixpath.dirname(url))].append(url)
    single = []
    for folder, group in by_folder.items():
        if len(group) < _FILES_WORTH_A_LISTING:
            single += group
            continue
        listed = {storage.join(folder, path): info for path, info in storage.find(folder).items()}
        found |= {url: _remote_stat(listed[url]) for url in group if url in listed}
    found |= zip(single, fetch.concurrently(_stat, single), strict=True)
    return {url: stat for url, stat in found.items() if stat}


def _stat(url: str) -> _Stat | None:
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        storage.attempting("read", url),
    ):
        if storage.is_local(url):
            # A program can put the modification time back, but not the change time.
            stat = Path(storage.absolute(url)).stat()
            return _Stat(stat.st_size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")
        fs, path = storage.filesystem(url)
        return _remote_stat(fs.info(path))
    return None


def _remote_stat(info: Mapping[str, Any]) -> _Stat:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "unknown")
    return _Stat(int(info["size"]), str(version))
