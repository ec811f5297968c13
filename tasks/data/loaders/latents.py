"""Reading what `tessera latents` wrote, as tensors."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from infra import storage
from infra.errors import UserError
from infra.storage import fetch
from tasks.data.formats import mds, mds_encodings
from tasks.data.formats.common import LATENTS_FILE, LATENTS_FORMAT
from tasks.data.sources.base import Reject


def read_latents(url: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Iterate in order over the rows that `tessera latents` wrote, or those of one subdirectory.

    Latents and masks are tensors in their recorded shapes. The other columns are Python values,
    with images as the bytes of their files, and pickles as bytes that nobody has loaded.
    """
    folder = storage.absolute(os.fspath(url))
    index_url = storage.join(folder, mds.INDEX)
    try:
        description = storage.read_json(storage.join(folder, LATENTS_FILE))
        index = storage.read_bytes(index_url)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{folder} has no {LATENTS_FILE} with an {mds.INDEX}. Name the DEST of a "
            "`tessera latents` that finished."
        ) from None
    if description["format"] > LATENTS_FORMAT:
        raise UserError(
            f"{folder} has format {description['format']}, and this Tessera reads up to "
            f"{LATENTS_FORMAT}. Upgrade Tessera to open it."
        )
    return _rows(folder, mds.parse_index(index, index_url), description["columns"])


def _rows(
    folder: str, shards: list[mds.Shard], tensors: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the decoded rows. `tensors` has the dtype and shape of each column of latents."""
    for shard in shards:
        url = posixpath.join(folder, shard.names[0])
        try:
            with fetch.open_stream(url) as stream:
                for row in mds.read(stream, url, shard, max_bytes=mds.MAX_SHARD_BYTES):
                    if isinstance(row, Reject):
                        raise _shard_error(url, f"is damaged: {row.detail}")
                    yield {
                        column.name: _value(column, row.values[column.name], tensors)
                        for column in shard.columns
                    }
        except FileNotFoundError:
            raise _shard_error(url, "is missing") from None


def _shard_error(url: str, problem: str) -> UserError:
    return UserError(f"{url} {problem}. Restore it, or run `tessera latents` again without it.")


def _value(column: mds.Column, data: bytes, tensors: dict[str, Any]) -> Any:
    if tensor := tensors.get(column.name):
        # A copy, since torch wants memory that it may write to.
        values = np.frombuffer(bytearray(data), tensor["dtype"])
        return torch.from_numpy(values.reshape(tensor["shape"]))
    if mds_encodings.is_readable(column.encoding):
        return mds_encodings.decode(column.encoding, data)
    return data
