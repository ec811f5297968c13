"""Finding the WebDataset shards that a loader's argument names."""

import glob
import os
import posixpath
from collections.abc import Iterable

from infra import storage
from infra.errors import UserError
from infra.storage import fetch, folders
from tasks.data.sources.layouts.webdataset import SUFFIXES
from tasks.data.sources.listing import expand, has_forbidden_pipe

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_shards(shards: Shards, allow_pipe: bool) -> list[str]:
    """Return the shards' URLs in the order given. Only globs and folders cost a request."""
    given = [shards] if isinstance(shards, str | os.PathLike) else shards
    urls = [url for entry in expand([os.fspath(each) for each in given]) for url in _urls(entry)]
    if has_forbidden_pipe(urls, allow_pipe):
        raise UserError(
            "A pipe: shard runs a shell command. If you trust where it came from, pass "
            "allow_pipe=True or set TESSERA_ALLOW_PIPE=1."
        )
    if all(_is_missing_here(url) for url in urls):
        raise UserError(f"The shard {urls[0]} does not exist, nor does any other. Check the path.")
    return urls


def _is_missing_here(url: str) -> bool:
    return not url.startswith(fetch.PIPE) and storage.is_local(url) and not storage.exists(url)


def _urls(entry: str) -> list[str]:
    """Return the tars in a folder or a glob. Any other entry is a shard itself."""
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
