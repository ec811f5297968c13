"""Saving the training state in the background, and finding it again."""

import copy
import dataclasses
import json
import logging
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from infra import storage
from infra.backends import Backend
from infra.errors import UserError
from infra.manifest import MANIFEST, DamagedError, File, Manifest, store
from models.weights import Parts, StoredTensors, index_name, piece_name, write_piece
from tasks.bundles import locator
from tasks.training.state import Record, TrainState, fill_from

_log = logging.getLogger(__name__)

_OPTIMIZER = "optimizer"
_RECORD = "record.json"


class DivergedError(UserError):
    """Training has stopped giving finite numbers."""


def snapshot(tensors: Mapping[str, Tensor], backend: Backend) -> dict[str, Parts]:
    return {name: (tensor.shape, backend.parts(tensor)) for name, tensor in tensors.items()}


def store_tensors(folder: str, name: str, tensors: Mapping[str, Parts]) -> dict[str, File]:
    """Store a snapshot, and return its files by their names in a bundle."""
    for key, (_, parts) in tensors.items():
        if not all(values.isfinite().all() for _, values in parts):
            raise DivergedError(f"{key} is not finite, so it was not saved. Lower the lr.")
    with tempfile.TemporaryDirectory() as temporary:
        piece = Path(temporary, piece_name(name, 0))
        index = write_piece(tensors, piece)
        return {
            piece.name: store(folder, piece.name, piece),
            index_name(name): store(folder, index_name(name), storage.to_json(index)),
        }


class Checkpoints:
    """The checkpoints of one job, in `step-N` folders.

    Each is `template` plus the state. The template names the rest of the model's files, so a
    checkpoint can be used wherever the finished model could.
    """

    def __init__(
        self, folder: str, name: str, template: Manifest, keep: int, backend: Backend
    ) -> None:
        self._folder, self._name, self._template = folder, name, template
        self._keep, self._backend = keep, backend
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def restore(self, state: TrainState) -> bool:
        """Load the newest sound checkpoint, if there is one."""
        for uri in self._newest_first():
            try:
                manifest = Manifest.find(uri)
                if manifest is None:
                    continue
                locate = locator(manifest.files)
                record = Record(**json.loads(manifest.files[_RECORD].read()))
                stored = [StoredTensors(name, locate) for name in (self._name, _OPTIMIZER)]
                for each in manifest.files:  # Before the state is touched.
                    if each.startswith((self._name, _OPTIMIZER)):
                        locate(each)
            except DamagedError as error:
                _log.warning("Passing over a checkpoint: %s %s.", error.url, error.problem)
                continue
            fill_from(stored[0], state.weights(), self._backend)
            fill_from(stored[1], state.other_tensors(), self._backend)
            state.record = record
            return True
        return False

    def save(self, state: TrainState) -> None:
        """Copy the state to the host, and write it while training goes on."""
        self.wait()
        weights = snapshot(state.weights(), self._backend)
        others = snapshot(state.other_tensors(), self._backend)
        self._saving = self._writer.submit(
            self._write, weights, others, copy.deepcopy(state.record)
        )

    def wait(self) -> None:
        """Return once the last save is done, or raise what went wrong with it."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _write(self, weights: dict[str, Parts], others: dict[str, Parts], record: Record) -> None:
        uri = storage.join(self._folder, f"step-{record.step:09}")
        files = self._template.files | store_tensors(uri, self._name, weights)
        files |= store_tensors(uri, _OPTIMIZER, others)
        files[_RECORD] = store(uri, _RECORD, storage.to_json(dataclasses.asdict(record)))
        dataclasses.replace(self._template, uri=uri, kind="checkpoint", files=files).commit()
        self._prune(uri)

    def _prune(self, newest: str) -> None:
        """Later folders are left alone: they are damaged, or another writer's."""
        num_kept = 0
        for uri in (uri for uri in self._newest_first() if uri <= newest):
            manifest = storage.join(uri, MANIFEST)
            if num_kept < self._keep and storage.exists(manifest):
                num_kept += 1
            else:
                storage.remove(manifest)  # First, so that half a checkpoint is never found.
                storage.remove(uri)

    def _newest_first(self) -> list[str]:
        names = storage.list_names(self._folder)
        return [storage.join(self._folder, n) for n in reversed(names) if n.startswith("step-")]
