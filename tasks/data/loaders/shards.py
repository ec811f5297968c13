"""Finding WebDataset shards."""

import glob
import os
import posixpath
from collections.abc import Iterable

from infra import storage
from infra.errors import UserError
from infra.storage import fetch, folders
from tasks.data.sources.layouts.webdataset import SUFFIXES
from tasks.data.sources.listing import expand

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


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
    if not pipes and all(storage.is_local(url) and not storage.exists(url) for url in urls):
        raise UserError(f"The shard {urls[0]} does not exist, nor does any other. Check the path.")
    return urls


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
