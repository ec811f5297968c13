"""Reading the files of a dataset, which may lie on a disk, in a bucket, in a zip or on the web.

A file that is gone raises `FileNotFoundError`. Trouble that may pass is tried again, and then
raises `UnreachableError`, so that no caller can mistake an outage for a missing file.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import subprocess
import tempfile
import threading
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from infra import storage
from infra.errors import UserError
from infra.text import likeliest_encoding

Item = TypeVar("Item")
Result = TypeVar("Result")

PIPE = "pipe:"
_ZIP = "zip://"
_UTF8_FLAG = 0x800  # A zip's member has it if its name is declared to be UTF-8.
_UNIX = 3  # A zip's number for the kind of system that made it.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_SIGPIPE_STATUSES = (141, -13)
_PASSING_STATUSES = (408, 425, 429)
_GONE_STATUSES = (404, 410)
_WAITS = (0.2, 0.5, 1.5, 4.0, 8.0)  # Seconds between tries.
_LONGEST_WAIT = 60
_TIMEOUTS = (10, 30)  # Seconds to connect, and between two reads.
_THREADS = 32

_local = threading.local()
_archive_lock = threading.Lock()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())  # Workers share no connection.


class UnreachableError(UserError):
    """A server kept failing in a way that says nothing about the file."""


class RefusedError(UnreachableError):
    """A server will not give the file now, as when a link has expired. Asking again is no use."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class TooLargeError(Exception):
    """A file has more bytes than the caller allows."""


class _BusyError(Exception):
    """A web server has asked us to try again. `seconds` is how long it wants us to wait."""

    def __init__(self, status: int, retry_after: str) -> None:
        super().__init__(f"HTTP {status}")
        self.seconds = min(int(retry_after), _LONGEST_WAIT) if retry_after.isdecimal() else 0


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def unescaped(path: str) -> str:
    """Restore the bytes of a name that are not UTF-8, which a stored path holds as `\\udce9`."""
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), path)


def member_url(archive: str, member: str) -> str:
    """Return the URL of a file inside a zip, as fsspec writes it."""
    return f"{_ZIP}{member}::{archive}"


def split_member(url: str) -> tuple[str, str] | None:
    """Return the archive and the member of a URL that `member_url` made, or else None."""
    if not url.startswith(_ZIP):
        return None
    member, _, archive = url.removeprefix(_ZIP).rpartition("::")
    return archive, member


def open_archive(url: str) -> zipfile.ZipFile:
    """Return a zip that is shared and stays open.

    Reading its directory costs far more than reading a member. A local zip that has changed is
    opened again.
    """
    version = Path(unescaped(url)).stat().st_ctime_ns if "://" not in url else 0
    with _archive_lock:
        return _open_archive(url, version)


def close_archives() -> None:
    _open_archive.cache_clear()


@functools.lru_cache(maxsize=4)
def _open_archive(url: str, version: int) -> zipfile.ZipFile:
    """Open a zip, with its members under the names that their maker saw."""
    archive = zipfile.ZipFile(unescaped(url) if "://" not in url else _open_file(url))
    # `zipfile` reads a name without the flag as cp437, but macOS writes UTF-8 there, and Windows
    # its own code page.
    unflagged = {
        member: member.filename.encode("cp437", "replace")
        for member in archive.infolist()
        if not member.flag_bits & _UTF8_FLAG and not member.filename.isascii()
        if member.filename == member.orig_filename  # Otherwise an extra field gave its name.
    }
    is_from_unix = any(member.create_system == _UNIX for member in unflagged)
    among = ("utf-8", "cp1252" if is_from_unix else "cp850", "cp932", "gb18030", "cp949")
    encoding = likeliest_encoding(b"\n".join(unflagged.values()), among) or "cp437"
    for member, name in unflagged.items():
        member.filename = name.decode(encoding, "replace")
    for member in archive.infolist():  # Some tools of Windows write its own separator.
        member.filename = member.filename.replace("\\", "/")
    archive.NameToInfo = {member.filename: member for member in archive.infolist()}
    return archive


def read_bytes(url: str, max_bytes: int) -> bytes:
    """Read a whole file, or raise `TooLargeError`.

    This never runs a command, so `url` may come from a dataset's rows.
    """

    def read() -> bytes:
        if is_web(url):
            file = io.BytesIO()
            _get(url, file, max_bytes)
            return file.getvalue()
        if "://" in url and not split_member(url):
            data = storage.read_bytes(url)  # One request. Its size was checked in the listing.
        else:
            with _open_file(url) as stream:
                # In pieces, as asking for `max_bytes` at once would allocate that much.
                pieces = iter(lambda: stream.read(2**16), b"")
                data = b"".join(itertools.islice(pieces, max_bytes // 2**16 + 1))
        if len(data) > max_bytes:
            raise TooLargeError(url)
        return data

    return retrying(url, read)


@contextlib.contextmanager
def open_stream(url: str) -> Iterator[IO[bytes]]:
    """Open a URL, a member of a zip, or a `pipe:`. The caller has checked that pipes may run."""
    opened = _open_pipe(url.removeprefix(PIPE)) if url.startswith(PIPE) else _open_file(url)
    with opened as stream:
        yield stream


@contextlib.contextmanager
def open_response(url: str) -> Iterator[IO[bytes]]:
    """Stream a file from the web. It cannot seek, and the caller does the retrying."""
    with _request(url) as response:
        response.raw.decode_content = True
        response.raw.auto_close = False
        yield io.BufferedReader(response.raw, 2**18)


def web_headers(url: str) -> Mapping[str, str]:
    """Return the headers of a file on the web, from a GET, since signed URLs refuse HEAD."""
    with retrying(url, lambda: _request(url)) as response:
        return response.headers


def retrying(
    url: str, attempt: Callable[[], Result], waits: Sequence[float] = (), verb: str = "fetched"
) -> Result:
    """Call `attempt` until it works, if `url` is remote and the error is of a passing kind."""
    container, _ = split_member(url) or (url, "")
    if url.startswith(PIPE) or "://" not in container:
        return attempt()
    import tenacity

    waits = waits or _WAITS
    planned = tenacity.wait_chain(*map(tenacity.wait_fixed, waits))
    lasting = (FileNotFoundError, PermissionError, TooLargeError, UserError, zipfile.BadZipFile)

    def wait(state: Any) -> float:
        return max(planned(state), getattr(state.outcome.exception(), "seconds", 0))

    # Each file system has errors of its own, so those that last are listed instead.
    passing = tenacity.retry_if_exception_type() & tenacity.retry_if_not_exception_type(lasting)
    stop = tenacity.stop_after_attempt(len(waits) + 1)
    try:
        return tenacity.Retrying(retry=passing, wait=wait, stop=stop)(attempt)
    except PermissionError as error:
        raise UserError(f"{url} may not be read ({error}). Check your credentials.") from None
    except tenacity.RetryError as error:
        raise UnreachableError(
            f"{url} could not be {verb} in {len(waits) + 1} tries "
            f"({error.last_attempt.exception()}). Run again when it answers: finished work is kept."
        ) from None


def concurrently(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = _THREADS
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, from threads.

    This is for work that mostly waits. `items` is read only a little ahead.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        calls = (pool.submit(function, item) for item in items)
        for call in reading_ahead(calls, 2 * threads):
            yield call.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def reading_ahead(items: Iterator[Item], count: int) -> Iterator[Item]:
    """Yield each item only once `count` are in hand, so that calls which they start overlap."""
    waiting = deque(itertools.islice(items, count - 1))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def _open_file(url: str) -> IO[bytes]:
    if "://" not in url:
        return Path(unescaped(url)).open("rb")
    if inside := split_member(url):
        try:
            return open_archive(inside[0]).open(inside[1])
        except KeyError:
            raise FileNotFoundError(url) from None
    if is_web(url):
        # Many servers cannot send part of a file, and a copy can be fetched again if it breaks.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        retrying(url, lambda: _get(url, copy))
        copy.seek(0)
        return copy
    fs, path = storage.filesystem(url)
    return retrying(url, lambda: fs.open(path, "rb"))


def _get(url: str, file: IO[bytes], max_bytes: float = float("inf")) -> None:
    """Download a file from the web into `file`, in place of what an earlier try wrote there."""
    file.seek(0)
    file.truncate()
    with _request(url) as response:
        if int(response.headers.get("Content-Length", 0)) > max_bytes:
            raise TooLargeError(url)
        for piece in response.iter_content(2**16):
            file.write(piece)
            if file.tell() > max_bytes:
                raise TooLargeError(url)


def _request(url: str) -> Any:
    """Send a GET on this thread's session, and raise the error that fits a bad status."""
    import requests

    if not hasattr(_local, "session"):
        _local.session = requests.Session()
        _local.session.headers["User-Agent"] = "tessera-dalle"
    try:
        response = _local.session.get(url, stream=True, timeout=_TIMEOUTS)
    except (ValueError, requests.TooManyRedirects) as error:  # An invalid URL is a ValueError.
        raise FileNotFoundError(str(error)) from None
    if (status := response.status_code) >= 400:
        response.close()
        if status >= 500 or status in _PASSING_STATUSES:
            raise _BusyError(status, response.headers.get("Retry-After", ""))
        if status in _GONE_STATUSES:
            raise FileNotFoundError(f"HTTP {status}")
        raise RefusedError(f"{url} answers {status}. Check that you may read it.", status)
    return response


@contextlib.contextmanager
def _open_pipe(command: str) -> Iterator[IO[bytes]]:
    """Yield a shell command's output, and raise afterwards if the command has failed."""
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout is not None
            yield process.stdout
            # An archive's reader leaves the padding at its end unread.
            finished = len(process.stdout.read(2**16)) < 2**16
        # A command whose reader stopped early fails in ways of its own, and that is no fault.
        if finished and process.returncode not in (0, *_SIGPIPE_STATUSES):
            errors.seek(0)
            raise UserError(
                f"`{command}` exited with status {process.returncode}: "
                f"{errors.read()[-500:].decode(errors='replace').strip()} "
                "Mend the command or run again: finished shards are kept."
            )
