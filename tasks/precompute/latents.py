"""T5 and CLIP latents as further columns of MDS, the way MosaicML's trainers read them."""

import copy
import functools
import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infra import storage
from infra.errors import UserError
from infra.progress import Progress, no_progress
from infra.storage.manifest import Manifest, stage_key
from models.io.published import HubRef, tokenize
from models.text.kinds import TEXT_ENCODERS
from tasks.data.formats import mds
from tasks.data.formats.common import LATENTS_FILE, LATENTS_FORMAT
from tasks.data.sources.base import Reject
from tasks.precompute.config import LatentsConfig
from tasks.precompute.inputs import MdsSample, open_inputs
from tasks.precompute.originals import original_rows
from tasks.precompute.output import Outcome, Output, Part
from tasks.precompute.plan import Plan, pin_model

_VERSION = 1
_SHARD_BYTES = 2**30
_MODEL_TYPES = {"t5": ("t5", "mt5", "umt5"), "clip": ("clip_text_model", "clip")}
_SHARD_NAMES = r"shard\.\d+\.mds(\.\w+)?"


@dataclass(frozen=True)
class LatentsPlan(Plan):
    """`models` and `lengths`, which are in tokens, are by the kind of encoder: "t5" or "clip"."""

    KIND = "latents"
    config: LatentsConfig
    lengths: dict[str, int]

    @classmethod
    def of(cls, config: LatentsConfig) -> "LatentsPlan":
        if config.compression:
            mds.parse_compression(config.compression)
        models = {}
        for kind, (name, subfolder) in config.encoders.items():
            classes = {each: TEXT_ENCODERS[each] for each in _MODEL_TYPES[kind]}
            models[kind] = pin_model(name, subfolder, classes, config)
        lengths = {"t5": config.t5_length} if "t5" in models else {}
        if "clip" in models:
            most = _text_config(models["clip"]).max_position_embeddings
            lengths["clip"] = config.clip_length or most
            if lengths["clip"] > most:
                raise UserError(
                    f"clip_length is {config.clip_length}. This CLIP has {most} at most."
                )
        plan = cls(config, models, lengths)
        if plan.shard_size * plan.bytes_per_row > mds.MAX_SHARD_BYTES:
            raise UserError(
                f"Latents take {plan.bytes_per_row:,} bytes a sample, and a shard of MDS holds "
                f"4 GiB. Lower the shard size to {_SHARD_BYTES // plan.bytes_per_row:,}."
            )
        return plan

    @property
    def columns(self) -> dict[str, dict[str, Any]]:
        """The dtype and shape of each new column."""
        columns = {}
        for kind, length in self.lengths.items():
            width = _text_config(self.models[kind]).hidden_size
            shapes = {"ATTENTION_MASK": [length], "LATENTS": [length, width]}
            if kind == "clip":
                shapes["POOLED_TEXT"] = [width]
            for name, shape in shapes.items():
                dtype = "bool" if name == "ATTENTION_MASK" else self.config.dtype
                columns[self.column(kind, name)] = {"dtype": dtype, "shape": shape}
        return columns

    def column(self, kind: str, name: str) -> str:
        return f"{self.config.prefix}{kind.upper()}_{name}"

    @property
    def bytes_per_row(self) -> int:
        columns = self.columns.values()
        return sum(np.dtype(each["dtype"]).itemsize * math.prod(each["shape"]) for each in columns)

    @property
    def shard_size(self) -> int:
        return self.config.shard_size or max(1, _SHARD_BYTES // self.bytes_per_row)

    @property
    def description(self) -> dict[str, Any]:
        """The content of `latents.json`."""
        return {
            "format": LATENTS_FORMAT,
            "columns": self.columns,
            "encoders": {
                kind: {"name": model.name, **model.identity} for kind, model in self.models.items()
            },
            "precision": self.config.precision,
            "zero_padding": self.config.zero_padding,
        }

    @property
    def recipe(self) -> str:
        settings = self.description | {
            "encoders": {kind: model.identity for kind, model in self.models.items()},
            "compression": self.config.compression,
        }
        return stage_key(self.KIND, _VERSION, {}, settings)


def write_latents(
    source: str, dest: str, plan: LatentsPlan, *, progress: Progress = no_progress
) -> Outcome:
    """Copy a source to MDS with the new columns, keeping the shards that are up to date."""
    subdirs = _clean_subdirs(plan.config.subdirs)
    output = Output(dest, plan, indexes=[mds.INDEX, LATENTS_FILE])
    with open_inputs(source, output.dest, plan.config, subdirs) as inputs:
        rows = _without_clashes(original_rows(inputs, subdirs), set(plan.columns))
        outcome = output.fill(inputs, rows, functools.partial(LatentsWorker, plan), progress)
    output.sweep(_SHARD_NAMES, subdirs)
    _write_indexes(output, plan.description, with_earlier=bool(subdirs))
    outcome.manifest.commit()
    return outcome


class LatentsWorker:
    """Holds the encoders, and turns a part's rows into a shard."""

    def __init__(self, plan: LatentsPlan) -> None:
        self._plan = plan
        self._encoders = {
            kind: (model.load_tokenizer(), model.load_encoder(plan.config.precision))
            for kind, model in plan.models.items()
        }

    def __call__(self, part: Part) -> Manifest:
        arrays, metrics = self.encode([row.caption for row in part.rows])
        for name, array in arrays.items():
            self._check_finite(name, array, part.rows)
        columns = [*part.rows[0].columns, *(mds.Column(name, "bytes") for name in arrays)]
        rows = [
            row.values | {name: array[number].data.cast("B") for name, array in arrays.items()}
            for number, row in enumerate(part.rows)
        ]
        name, data, entry = mds.pack(part.number, columns, rows, self._plan.config.compression)
        metrics["empty_captions"] = sum(not row.caption.strip() for row in part.rows)
        return part.finish({name: data}, metrics, entry=entry)

    def encode(self, captions: list[str]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """Return the new columns, each [captions, ...], and how many captions each encoder cut."""
        import torch

        from models.text import encoders

        plan = self._plan
        dtype = getattr(torch, plan.config.dtype)
        zero_padding = plan.config.zero_padding
        cut = {}
        arrays: dict[str, np.ndarray] = {}
        for kind, (tokenizer, model) in self._encoders.items():
            length = plan.lengths[kind]
            ids, cut[f"cut_for_{kind}"] = tokenize(tokenizer, captions, length)
            arguments = (model, ids, length, tokenizer.pad_token_id, dtype)
            tensors = {"ATTENTION_MASK": encoders.attention_masks(ids, length)}
            if kind == "t5":
                tensors["LATENTS"] = encoders.t5_latents(*arguments, zero_padding=zero_padding)
            else:
                tensors["LATENTS"], tensors["POOLED_TEXT"] = encoders.clip_latents(
                    *arguments, zero_padding=zero_padding
                )
            arrays |= {plan.column(kind, name): each.numpy() for name, each in tensors.items()}
        return arrays, cut

    def _check_finite(self, name: str, array: np.ndarray, rows: Sequence[MdsSample]) -> None:
        for row, values in zip(rows, array, strict=True):
            if not np.isfinite(values).all():
                is_float16 = self._plan.config.dtype == "float16"
                remedy = (
                    "Store float32 with --dtype" if is_float16 else "Check the encoder's weights"
                )
                raise UserError(f"{name} of {row.where} is not finite as {values.dtype}. {remedy}.")


def _text_config(model: HubRef) -> Any:
    return getattr(model.config, "text_config", model.config)


def _clean_subdirs(subdirs: Sequence[str]) -> list[str]:
    clean = list(dict.fromkeys(posixpath.normpath(each.strip("/") or ".") for each in subdirs))
    for each in clean:
        is_nested = any(each.startswith(f"{other}/") for other in clean)
        if each == "." or ".." in each.split("/") or is_nested:
            raise UserError(f"The subdirectory {each} must lie in the source, and not in another.")
    return clean


def _without_clashes(
    rows: Iterator[MdsSample | Reject], names: set[str]
) -> Iterator[MdsSample | Reject]:
    for row in rows:
        if isinstance(row, MdsSample) and (clash := names.intersection(row.values)):
            raise UserError(
                f"{row.where} already has a column called {min(clash)}. Keep both with --prefix."
            )
        yield row


def _write_indexes(output: Output, description: dict[str, Any], with_earlier: bool) -> None:
    """Write an index in each subdirectory, and one of them all at the top."""
    entries = [(shard.details["folder"], shard.details["entry"]) for shard in output.shards]
    folders: dict[str, list[dict[str, Any]]] = {}
    for folder, entry in entries:
        folders.setdefault(folder, []).append(entry)
    for folder in filter(None, folders):
        _publish(storage.join(output.dest, folder), folders[folder], description)
    if with_earlier:  # Subdirectories may be done one run at a time.
        entries = []
        for url in sorted(output.files(), key=lambda each: each.split("/")):
            folder, name = posixpath.split(storage.relative(url, output.dest))
            if (
                folder
                and name == mds.INDEX
                and _read_description(posixpath.dirname(url)) == description
            ):
                entries += [(folder, entry) for entry in storage.read_json(url)["shards"]]
    _publish(output.dest, [_from_above(*each) for each in entries], description)


def _read_description(folder: str) -> Any:
    url = storage.join(folder, LATENTS_FILE)
    return storage.read_json(url) if storage.exists(url) else None


def _publish(folder: str, entries: list[dict[str, Any]], description: dict[str, Any]) -> None:
    storage.write_json(storage.join(folder, LATENTS_FILE), description)
    mds.write_index(folder, entries)


def _from_above(folder: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Return a shard's entry for the index at the top, whose paths start there."""
    entry = copy.deepcopy(entry)
    for file in filter(None, (entry["raw_data"], entry["zip_data"])):
        file["basename"] = posixpath.join(folder, file["basename"])
    return entry
