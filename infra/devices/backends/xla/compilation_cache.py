"""Keeping compiled programs in storage, for the slice that replaces a lost one."""

import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_xla import runtime

from infra import storage
from infra.errors import StorageError

_log = logging.getLogger(__name__)


class CompilationCache:
    """torch-xla's cache, which must be a local folder, and its copy at `url`.

    A program's file is named by a hash of its graph, the devices and the versions.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._scratch = tempfile.TemporaryDirectory(prefix="tessera-xla-")
        self._folder = Path(self._scratch.name)
        self._stored = set(storage.list_names(url))
        self._uploader = ThreadPoolExecutor(1, "compilation-cache")
        for name in self._stored:
            storage.download(storage.join(url, name), self._folder / name)
        runtime.initialize_cache(str(self._folder))

    def store_new(self) -> None:
        """Call this from the thread that compiles, so that no file is half written."""
        for file in self._folder.iterdir():
            if file.name not in self._stored:
                self._stored.add(file.name)
                self._uploader.submit(self._upload, file)

    def _upload(self, file: Path) -> None:
        try:
            storage.upload(file, storage.join(self._url, file.name))
        except StorageError as error:
            _log.warning("A restart will have to compile again. %s", error)
