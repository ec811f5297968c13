"""Finding WebDataset shards, and opening one so that it can be read while it downloads."""

import contextlib
import glob
import io
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import IO

import requests

from infra import fetch, folders, storage
from infra.errors import UserError
from tasks.data.sources.listing import expand
from tasks.data.sources.webdataset import SUFFIXES

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TIMEOUTS = (10, 60)  # Seconds to connect, and between two reads.
_BUFFER_BYTES = 2**18


def find_shards(shards: Shards, allow_pipe: bool) -> list[str]:
    """Shards' URLs, in the order given. Only globs and folders cost a request."""
    given = [shards] if isinstance(shards, str | os.PathLike) else shards
    urls = [url for entry in expand([os.fspath(each) for each in given]) for url in _urls(entry)]
    pipes = [url for url in urls if url.startswith(fetch.PIPE)]
    if pipes and not (allow_pipe or os.environ.get("TESSERA_ALLOW_PIPE") == "1"):
        raise UserError(
            "A pipe: shard runs a shell command. If you trust where it came from, pass "
            "allow_pipe=True or set TESSERA_ALLOW_PIPE=1."
        )
    if not any(is_remote(url) or pipes or storage.exists(url) for url in urls):
        raise UserError(f"The shard {urls[0]} does not exist, nor does any other. Check the path.")
    return urls


def is_remote(url: str) -> bool:
    return not url.startswith(fetch.PIPE) and not storage.is_local(url)


@contextlib.contextmanager
def open_shard(url: str) -> Iterator[IO[bytes]]:
    """Like `fetch.open_stream`, which would first copy a file from the web to disk."""
    if not fetch.is_web(url):
        with fetch.open_stream(url) as stream:
            yield stream
        return
    with requests.get(url, stream=True, timeout=_TIMEOUTS) as response:
        if response.status_code in (404, 410):
            raise FileNotFoundError(url)
        if response.status_code in (401, 403):
            raise UserError(f"{url} answers {response.status_code}. Check that you may read it.")
        response.raise_for_status()
        response.raw.decode_content, response.raw.auto_close = True, False
        yield io.BufferedReader(response.raw, _BUFFER_BYTES)


def _urls(entry: str) -> list[str]:
    if entry.startswith(fetch.PIPE) or fetch.is_web(entry):
        return [entry]
    fs, path = storage.filesystem(entry)
    if glob.has_magic(entry) and not (storage.is_local(entry) and fs.exists(path)):
        found = fs.glob(path)
    elif not entry.lower().endswith(SUFFIXES) and fs.isdir(path):
        found = fs.find(path)
    else:
        return [entry]
    tars = (name for name in found if name.lower().endswith(SUFFIXES))
    names = sorted(name for name in tars if not folders.is_litter(posixpath.basename(name)))
    if not names:
        raise UserError(f"There is no tar file at {entry}. Name WebDataset shards.")
    return names if storage.is_local(entry) else [fs.unstrip_protocol(name) for name in names]
