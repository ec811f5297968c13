"""Reading the files of a dataset, which may lie on a disk, in a bucket, in a zip or on the web."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO

from infra import storage
from infra.errors import UserError

PIPE = "pipe:"
_ZIP = "zip://"
_SIGPIPE_STATUSES = (141, -13)


def member_url(archive: str, member: str) -> str:
    """The URL of a file inside a zip, as fsspec writes it."""
    return f"{_ZIP}{member}::{archive}"


@contextlib.contextmanager
def open_stream(url: str) -> Iterator[IO[bytes]]:
    """Open a URL, a member of a zip, or a `pipe:`. The caller has checked that pipes may run."""
    if url.startswith(PIPE):
        with _open_pipe(url.removeprefix(PIPE)) as stream:
            yield stream
    else:
        fs, path = storage.filesystem(url)
        with fs.open(path, "rb") as stream:
            yield stream


@contextlib.contextmanager
def _open_pipe(command: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout is not None
            yield process.stdout
            finished = not process.stdout.read(1)
        # A command whose reader stopped early fails in ways of its own, and that is no fault.
        if finished and process.returncode not in (0, *_SIGPIPE_STATUSES):
            errors.seek(0)
            raise UserError(
                f"`{command}` exited with status {process.returncode}: "
                f"{errors.read()[-500:].decode(errors='replace').strip()} "
                "Mend the command or run again: finished shards are kept."
            )
