"""Saving the training state in the background, and finding it again."""

import copy
import dataclasses
import itertools
import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from infra import storage
from infra.devices.backends import Backend
from infra.devices.backends.hosts import Hosts
from infra.errors import UserError
from infra.storage.manifest import MANIFEST, DamagedError, File, Manifest, store
from models.io.weights import (
    Parts,
    StoredTensors,
    index_name,
    merge_indexes,
    piece_name,
    write_piece,
)
from tasks.artifacts.bundles import kept_prefix, locator, select
from tasks.training.state import Record, TrainState, fill_from

_log = logging.getLogger(__name__)

_OPTIMIZER = "optimizer"
_RECORD = "record.json"


class DivergedError(UserError):
    """Training has stopped giving finite numbers."""


def snapshot(tensors: Mapping[str, Tensor], backend: Backend) -> dict[str, Parts]:
    """Copy the parts that this host has to store, so that training can go on."""
    return {name: (tensor.shape, backend.parts(tensor)) for name, tensor in tensors.items()}


def store_tensors(
    folder: str, name: str, tensors: Mapping[str, Parts], hosts: Hosts
) -> dict[str, File]:
    """Store every host's snapshot, and return the files by their names in a bundle."""

    def write() -> dict[str, Any]:
        for key, (_, parts) in tensors.items():
            if not all(values.isfinite().all() for _, values in parts):
                raise DivergedError(f"{key} is not finite, so it was not saved. Lower the lr.")
        if not any(parts for _, parts in tensors.values()):  # All that it holds are copies.
            return {}
        with tempfile.TemporaryDirectory() as temporary:
            piece = Path(temporary, piece_name(name, hosts.index))
            index = write_piece(tensors, piece)
            file = store(folder, piece.name, piece)
        return {"name": piece.name, "index": index, "file": dataclasses.asdict(file)}

    pieces = list(filter(None, hosts.each(write)))
    index = storage.to_json(merge_indexes(piece["index"] for piece in pieces))
    files = {piece["name"]: File(**piece["file"]) for piece in pieces}
    return files | store_once(folder, index_name(name), index, hosts)


def store_once(folder: str, name: str, content: bytes, hosts: Hosts) -> dict[str, File]:
    """Store host 0's content. A bucket refuses many writes of one object at once."""
    return {name: File(**hosts.first(lambda: dataclasses.asdict(store(folder, name, content))))}


class Checkpoints:
    """The checkpoints of one job, in `step-N` folders.

    Each is `template` plus the state. The template names the rest of the model's files, so a
    checkpoint can be used wherever the finished model could.
    """

    def __init__(
        self, folder: str, name: str, template: Manifest, keep: int, backend: Backend
    ) -> None:
        self._folder = folder
        self._name = name
        self._template = template
        self._keep = keep
        self._backend = backend
        self._hosts = backend.hosts
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def restore(self, state: TrainState) -> bool:
        """Load the newest checkpoint that is sound for every host, if there is one."""
        groups = {self._name: state.weights(), _OPTIMIZER: state.other_tensors()}
        record = self._load(self._hosts.first(self._committed), groups)
        state.record = record or state.record
        return record is not None

    def restore_weights(self, state: TrainState, steps: Sequence[int]) -> int:
        """Load the weights of the first of `steps` that has a sound checkpoint.

        If none has, keep the present weights. Return the step that the weights are from.
        """
        committed = self._hosts.first(self._committed)
        better = itertools.takewhile(lambda step: step != state.record.step, steps)
        uris = [uri for uri in map(self._uri, better) if uri in committed]
        return (self._load(uris, {self._name: state.weights()}) or state.record).step

    def copy_weights(self, step: int, folder: str) -> dict[str, File]:
        """Store a checkpoint's weights in an output's folder. A damaged one gives no files."""

        def copy() -> dict[str, Any]:
            try:
                if (manifest := Manifest.find(self._uri(step))) is None:
                    raise DamagedError(self._uri(step), "is missing")
                own = select(manifest.files, self._name)
                paths = {kept_prefix(step) + name: locator(own)(name) for name in own}
            except DamagedError as error:
                _log.warning("Passing over a checkpoint: %s %s.", error.url, error.problem)
                return {}
            return {name: dataclasses.asdict(store(folder, name, paths[name])) for name in paths}

        return {name: File(**each) for name, each in self._hosts.first(copy).items()}

    def _load(self, uris: list[str], groups: dict[str, dict[str, Tensor]]) -> Record | None:
        """Fill the groups of tensors from the first checkpoint that is sound for every host."""
        for uri in uris:
            problem = None
            try:  # Every file is checked before the state is touched.
                if (manifest := Manifest.find(uri)) is None:
                    raise DamagedError(uri, "has been replaced by another writer")
                files = manifest.files
                record = Record(**json.loads(files[_RECORD].read()))
                stored = {name: self._open(name, files, group) for name, group in groups.items()}
            except DamagedError as error:
                problem = f"{error.url} {error.problem}"
            if problem := next(filter(None, self._hosts.gather(problem)), None):
                _log.warning("Passing over a checkpoint: %s.", problem)
                continue
            for name, group in groups.items():
                fill_from(stored[name], group, self._backend)
            return record
        return None

    def _open(self, name: str, files: dict[str, File], group: dict[str, Tensor]) -> StoredTensors:
        stored = StoredTensors(name, locator(files))
        for key, tensor in group.items():
            for box in self._backend.boxes(tensor):
                stored.open(key, box)
        return stored

    def save(self, state: TrainState, spared: Sequence[int] = ()) -> None:
        """Copy the state to the host, and write it while training goes on.

        The checkpoints of the `spared` steps are kept however old they are.
        """
        self.wait()
        weights = snapshot(state.weights(), self._backend)
        others = snapshot(state.other_tensors(), self._backend)
        self._saving = self._writer.submit(
            self._write, weights, others, copy.deepcopy(state.record), spared
        )

    def wait(self) -> None:
        """Return once the last save is done, or raise what went wrong with it."""
        saving = self._saving
        self._saving = None
        if saving is not None:
            saving.result()

    def _write(
        self,
        weights: dict[str, Parts],
        others: dict[str, Parts],
        record: Record,
        spared: Sequence[int],
    ) -> None:
        uri = self._uri(record.step)
        files = self._template.files | store_tensors(uri, self._name, weights, self._hosts)
        files |= store_tensors(uri, _OPTIMIZER, others, self._hosts)
        files |= store_once(uri, _RECORD, storage.to_json(dataclasses.asdict(record)), self._hosts)
        self._hosts.first(lambda: self._commit(uri, files, spared))

    def _commit(self, uri: str, files: dict[str, File], spared: Sequence[int]) -> None:
        dataclasses.replace(self._template, uri=uri, kind="checkpoint", files=files).commit()
        self._prune(uri, [*map(self._uri, spared)])

    def _prune(self, newest: str, spared: list[str]) -> None:
        """Remove old checkpoints. Later folders stay: they are damaged, or another writer's."""
        num_kept = 0
        for uri in (uri for uri in self._newest_first() if uri <= newest):
            manifest = storage.join(uri, MANIFEST)
            if num_kept < self._keep and storage.exists(manifest):
                num_kept += 1
            elif uri not in spared:
                storage.remove(manifest)  # First, so that half a checkpoint is never found.
                storage.remove(uri)

    def _uri(self, step: int) -> str:
        return storage.join(self._folder, f"step-{step:09}")

    def _committed(self) -> list[str]:
        return [uri for uri in self._newest_first() if storage.exists(storage.join(uri, MANIFEST))]

    def _newest_first(self) -> list[str]:
        names = storage.list_names(self._folder)
        return [storage.join(self._folder, n) for n in reversed(names) if n.startswith("step-")]
