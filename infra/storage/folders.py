"""What is in a folder, with a stamp for each file that changes when its content does."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from infra import storage
from infra.errors import UserError
from infra.storage import fetch

# Where Windows, macOS, Linux and the makers of network storage keep deleted files.
RECYCLE_BIN = re.compile(
    r"(^|/)([#@$.]recycle(\.bin)?|\.@?recycle_?bin|(?-i:RECYCLER)|\.Trash(es|-\d+|box)?|@sharebin"
    r"|Network Trash Folder)(/|$)",
    re.IGNORECASE,
)
# Hidden files and folders, snapshots, and what systems, Office and archivers leave behind.
_LITTER = re.compile(
    r"(^|/)(\.[^/]|~\$|(__MACOSX|__pycache__|@eaDir|@__thumb|System Volume Information"
    r"|[#~]snapshot|@Recently-Snapshot|[^/]*\.lrdata"
    r"|PaxHeaders?[^/]*|lost\+found|Thumbs\.db|ehthumbs\.db|desktop\.ini|Icon\r)(/|$))"
    r"|Zone\.Identifier$",
    re.IGNORECASE,
)
# Hashes and version numbers come first, since they are surer than times.
_VERSION_KEYS = (
    *("md5Hash", "ETag", "etag", "crc32c", "generation", "blob_id"),
    *("mtime", "updated", "LastModified", "Last-Modified", "last_modified", "created"),
)


class Entry(NamedTuple):
    """A file or a folder. `path` is relative to what was listed, with forward slashes."""

    path: str
    size: int | None = None
    stamp: str = ""
    is_folder: bool = False


def is_litter(path: str) -> bool:
    """Tell whether a path is hidden, or is something that a system or an archiver left behind."""
    return bool(_LITTER.search(path.removeprefix("./")) or RECYCLE_BIN.search(path))


def is_listed(path: str) -> bool:
    """Tell whether a listing shows a path. It shows a recycle bin, so that this can be counted."""
    return not _LITTER.search(RECYCLE_BIN.sub("/", path.removeprefix("./")))


def describe(url: str) -> Entry | None:
    """Return the entry of the file or folder at an absolute URL, or None if there is none."""
    try:
        if "://" not in url:
            return _local_entry("", Path(url).stat(), Path(url).is_dir())
        if fetch.is_web(url):
            headers = fetch.web_headers(url)
            size = None if "Content-Encoding" in headers else headers.get("Content-Length")
            return Entry("", int(size) if size else None, f"{size}:{_version(headers)}")
        fs, path = storage.filesystem(url)
        return _remote_entry("", fetch.retrying(url, lambda: fs.info(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UserError(f"Cannot open {url}: {error.strerror}.") from None


def children(url: str) -> Iterator[Entry]:
    """Yield what lies directly in a folder, in no order. The web has no folders to list."""
    if "://" not in url:
        yield from _local_children(url)
    elif not fetch.is_web(url):
        fs, path = storage.filesystem(url)
        try:
            infos = fetch.retrying(url, lambda: fs.ls(path, detail=True))
        except FileNotFoundError:
            return
        for info in infos:
            # A bucket can hold an empty object that stands for the folder itself.
            if (name := info["name"].rstrip("/")) != path.rstrip("/"):
                yield _remote_entry(posixpath.basename(name), info)


def walk(url: str, depth: float = float("inf"), skip: Collection[str] = ()) -> Iterator[Entry]:
    """Yield the files up to `depth` levels below a folder, if listed and not in `skip`."""

    def visit(prefix: str, above: tuple[str, ...]) -> Iterator[Entry]:
        folder = posixpath.join(url, prefix).rstrip("/") or "/"
        real = os.path.realpath(folder) if "://" not in folder else folder
        if real in above or (prefix and folder in skip):  # A link can lead back up.
            return
        for entry in children(folder):
            if not is_listed(entry.path):
                continue
            if not entry.is_folder:
                yield Entry(prefix + entry.path, entry.size, entry.stamp)
            elif len(above) + 1 < depth:
                yield from visit(f"{prefix}{entry.path}/", (*above, real))

    return visit("", ())


def _local_children(folder: str) -> Iterator[Entry]:
    try:
        entries = os.scandir(fetch.unescaped(folder))
    except PermissionError:
        if RECYCLE_BIN.search(folder):  # Often only an administrator may look into one.
            return
        raise UserError(f"{folder} may not be read. Change its permissions, or move it.") from None
    except (OSError, ValueError):  # Not there, not a folder, or not even a possible name.
        return
    with entries:
        for entry in entries:
            try:
                yield _local_entry(entry.name, entry.stat(), entry.is_dir())
            except OSError:  # A link to nowhere is listed, so that its reader can reject it.
                yield Entry(entry.name)


def _local_entry(path: str, stat: os.stat_result, is_folder: bool) -> Entry:
    # `cp -p` and unpackers restore the modification time, but nothing restores the change time.
    stamp = "" if is_folder else f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    return Entry(path, stat.st_size, stamp, is_folder)


def _remote_entry(path: str, info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(path, is_folder=True)
    return Entry(path, info.get("size"), f"{info.get('size')}:{_version(info)}")


def _version(info: Mapping[str, Any]) -> str:
    """Return the best sign of a remote file's version that its file system gives."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
