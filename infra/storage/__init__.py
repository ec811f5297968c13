"""Whole-object reads and writes on any fsspec URL.

A write is all or nothing, so a killed process never leaves half a file under a final name.
Object stores give that for whole-object uploads; on a local disk a temporary file stands in.
"""

import contextlib
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec.core import split_protocol

from infra.errors import StorageError, UserError, missing_extra, naming_a_full_disk
from infra.home import home

START_VARIABLE = "TESSERA_WORKING_FOLDER"
"""Where relative paths start, in a process whose own working folder means nothing to the user."""
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3"}
_WEB = ("http", "https")


def is_local(url: str) -> bool:
    return split_protocol(url)[0] in (None, "file", "local")


def absolute(url: str) -> str:
    """Return the form of `url` that means the same in any process: local paths become absolute."""
    if is_local(url):
        path = Path(os.environ.get(START_VARIABLE, ""), Path(split_protocol(url)[1]).expanduser())
        return os.path.normpath(path.absolute())
    return url.rstrip("/")


def join(url: str, *parts: str) -> str:
    """Append path parts, resolving `..`, which object stores would take literally."""
    protocol, separator, path = url.rpartition("://")
    return protocol + separator + posixpath.normpath(posixpath.join(path, *parts))


def relative(url: str, start: str) -> str:
    """Return the path from the folder `start` to `url`, which is on the same file system."""
    path = url.rpartition("://")[2]
    start_path = start.rpartition("://")[2]
    return posixpath.relpath(f"/{path}", f"/{start_path}")


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `url` and the path in it. Listings change, so none is cached."""
    protocol = split_protocol(url)[0]
    options = {} if is_local(url) or protocol in _WEB else {"use_listings_cache": False}
    try:
        return fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and protocol in _EXTRAS:
            raise missing_extra(f"the {protocol}:// file system", _EXTRAS[protocol]) from error
        raise UserError(f"Cannot open {url}: {error}") from error


def exists(url: str) -> bool:
    fs, path = filesystem(url)
    return fs.exists(path)


@contextlib.contextmanager
def attempting(verb: str, url: str) -> Iterator[None]:
    """Turn a failure into a `StorageError` that says "Cannot VERB URL".

    Each cloud's client has errors of its own, which seldom name the place. A missing file is still
    a `FileNotFoundError`.
    """
    try:
        with naming_a_full_disk():
            yield
    except (FileNotFoundError, NotADirectoryError, UserError, StorageError):
        raise
    except Exception as error:
        raise StorageError(f"Cannot {verb} {url}: {error or type(error).__name__}.") from error


def list_names(url: str) -> list[str]:
    """Return the sorted names directly inside a folder, or none if there is no such folder."""
    fs, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError), attempting("list", url):
        return sorted(posixpath.basename(each.rstrip("/")) for each in fs.ls(path, detail=False))
    return []


def find(url: str) -> dict[str, dict[str, Any]]:
    """Return what fsspec says of every file below a folder, by the file's path from there."""
    fs, path = filesystem(url)
    with attempting("list", url):
        found = fs.find(path, detail=True)
    return {name[len(path) :].strip("/"): info for name, info in found.items()}


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """Read a whole file, or its bytes from `start` up to `end`."""
    fs, path = filesystem(url)
    # s3fs would first ask for the size, to decide whether to fetch the file in pieces.
    options = {"max_concurrency": 1} if "s3" in fs.protocol else {}
    return fs.cat_file(path, start=start, end=end, **options)


def read_if_there(url: str) -> bytes | None:
    """Read a whole file, or return None if it does not exist."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), attempting("read", url):
        return read_bytes(url)
    return None


def read_json(url: str) -> Any:
    return json.loads(read_bytes(url))


def write_bytes(url: str, data: bytes) -> None:
    fs, path = filesystem(url)
    with attempting("write", url):
        if is_local(url):
            with replacing(Path(path)) as temporary:
                temporary.write_bytes(data)
        else:
            fs.pipe_file(path, data)


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode() + b"\n"


def write_json(url: str, value: Any) -> None:
    write_bytes(url, to_json(value))


def upload(file: Path, url: str) -> None:
    fs, path = filesystem(url)
    with attempting("write", url):
        if is_local(url):
            with replacing(Path(path)) as temporary:
                shutil.copyfile(file, temporary)
        else:
            fs.put_file(str(file), path)


def download(url: str, file: Path) -> None:
    fs, path = filesystem(url)
    with attempting("read", url), replacing(file) as temporary:
        fs.get_file(path, str(temporary))


def copy(source: str, url: str) -> None:
    """Copy a file, within one file system or from one to another."""
    if is_local(source):
        upload(Path(absolute(source)), url)
        return
    with tempfile.TemporaryDirectory() as temporary:
        file = Path(temporary, "copy")
        download(source, file)
        upload(file, url)


def remove(url: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    fs, path = filesystem(url)
    with contextlib.suppress(FileNotFoundError), attempting("delete", url):
        fs.rm(path, recursive=True)


def check_writable(folder: str, advice: str) -> None:
    """Raise a `UserError` that ends with `advice`, unless a file can be written in `folder`."""
    probe = join(absolute(folder), f".probe-{uuid.uuid4().hex}")
    try:
        write_bytes(probe, b"")
        remove(probe)
    except OSError as error:
        why = error.__cause__ or error
        raise UserError(f"Cannot write to {folder}: {why}. {advice}") from error


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `file` if the block finishes."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield temporary
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def root_or_default(root: str | None) -> str:
    """Return the storage root that a setting names, or else the one in the home folder."""
    return absolute(root or str(home() / "storage"))
