"""The encode_text stage: a frozen text encoder reads each distinct caption, once.

States are stored in parts of a few thousand captions, in the order of the shards, so that training
reads few parts at a time. Any later dataset uses the parts that hold its captions.
"""

import functools
import io
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from infra import storage
from infra.runtime.mapping import map_shards
from infra.storage import fetch
from infra.storage.manifest import Manifest, digest, stage_key, store
from models.io.published import HubRef
from models.text import anchors
from models.text.kinds import TEXT_ENCODERS, describe_text_encoder
from tasks.artifacts.kinds import KINDS
from tasks.artifacts.migrations.commit_keys import earlier_text_encoders
from tasks.artifacts.outputs import discard_damaged, find_intact
from tasks.artifacts.pretrained import check_safetensors, pin, read_licence
from tasks.data.shards import read_index
from tasks.jobs.encoder_workers import describe_workers, plan_workers
from tasks.reporting import say, stage_progress
from tasks.reporting.stage_tasks import Stopwatch
from tasks.training.data.text_states import (
    ENTRY,
    INDEX,
    StoredStates,
    caption_hashes,
    part_name,
    read_array,
)

_VERSION = 1
_PART, _STATES = "text-states", "states.npy"
_CAPTIONS_PER_PART = 2048
_CAPTIONS_FOR_THE_MEAN = 1024
_IDENTITY = ("subfolder", "architecture", "pooling", "max_tokens")

Encoder = dict[str, Any]
"""The "text_encoder" of a generator's description."""


def choose_encoder(
    name: str | None, max_tokens: int, inherited: Encoder | None, root: str
) -> Encoder | None:
    """A parent's encoder stays, since its weights read that one's states and no others."""
    if not name:
        return inherited
    wanted = pin_encoder(name, max_tokens)
    ref = HubRef.of(wanted)
    if inherited:
        theirs = HubRef.of(inherited)
        if ref.revision != theirs.revision and not ref.is_same_model(theirs):
            say(f"The parent's text encoder holds, which is {inherited['name']}.", logging.WARNING)
        return inherited
    # A folder's revision is its digest, so its keys have always been the same.
    if ref.is_folder or _part_names(_identity(wanted), root):
        return wanted
    if earlier := next(earlier_text_encoders(ref, root), None):
        del wanted["digest"]
        wanted["revision"] = earlier.revision
    return wanted


def _identity(encoder: Encoder) -> str:
    version = encoder.get("digest", encoder["revision"])
    return digest([version, *(encoder[key] for key in _IDENTITY)])


def pin_encoder(name: str, max_tokens: int) -> Encoder:
    name, _, subfolder = name.removeprefix("hf:").partition("#")
    found = pin(name, subfolder, TEXT_ENCODERS)
    check_safetensors(found.name, found.subfolder, "transformers", found.options)
    found.load_tokenizer()  # It may lack a padding token, or a package.
    pooling = found.read_json("1_Pooling/config.json") or {}
    how = describe_text_encoder(found.config, pooling, max_tokens)
    ref = replace(found.ref, architecture=how["architecture"])
    return ref.as_json() | how | {"licence": read_licence(found.snapshot)}


def encode_text(encoder: Encoder, tokens: Manifest, root: str) -> Manifest:
    """The states of every caption in `tokens`."""
    stopwatch = Stopwatch("encode_text")
    inputs = {"encoder": _identity(encoder), "captions": tokens.inputs["captions"]}
    key = stage_key("text", _VERSION, inputs, {})
    uri = storage.join(root, KINDS["text"].folder, key)
    output, ran = find_intact(uri, functools.partial(say, level=logging.WARNING))
    if output is None:
        output = _make(Manifest(uri, "text", key, inputs), encoder, tokens, root).commit()
    stopwatch.result(output, ran, "captions", "encoded")
    if num_cut := output.metrics["captions_cut"]:
        limit = encoder["max_tokens"]
        say(f"{num_cut} captions are cut to the text encoder's {limit} tokens.", logging.WARNING)
    return output


def describe_encoder(encoder: Encoder, states: Manifest) -> Encoder:
    """With what the captions in `states` decide. An inherited one keeps its mean and whitening."""
    own = states.details["anchors"]
    first = {"mean": states.details["mean"], "whitened": own}
    known = anchors.union(encoder.get("anchors", own), own, encoder["shape"][1])
    return first | encoder | {"anchors": known}


def _make(output: Manifest, encoder: Encoder, tokens: Manifest, root: str) -> Manifest:
    every = np.concatenate([caption_hashes(shard) for shard in _captions(tokens)])
    wanted, first = np.unique(every, return_index=True)
    parts = _stored_parts(output.inputs["encoder"], root)
    is_new = np.zeros(len(every), bool)
    is_new[first[~np.isin(wanted, _entries(parts)["hash"])]] = True
    if num_new := int(is_new.sum()):
        config = HubRef.of(encoder).load("AutoConfig", encoder["subfolder"])
        workers, threads = plan_workers([config], "float32")
        say(f"Encoding {num_new:,} captions on {describe_workers()}, in fp32.")
        make = functools.partial(_Worker, encoder, output.inputs["encoder"], root, threads)
        results = map_shards(make, _new_captions(tokens, is_new), use_gpu=True, max_workers=workers)
        with stage_progress("Encoding captions") as progress:
            for number, part in enumerate(results, 1):
                parts.append(part)
                progress(min(number * _CAPTIONS_PER_PART, num_new), num_new)
    entries = _entries(parts)
    entries = entries[np.unique(entries["hash"], return_index=True)[1]]
    entries = entries[np.isin(entries["hash"], wanted)]
    used = np.unique(entries["part"]).tolist()
    files = {part_name(number): parts[number].files[_STATES] for number in used}
    files[INDEX] = store(output.uri, INDEX, _npy(entries))
    found = map(StoredStates(files).by_hash, wanted[:_CAPTIONS_FOR_THE_MEAN])
    some = [each for each in found if each is not None]
    # What all captions share is taken away. With few, that would leave nothing to read.
    mean = np.sum([each.mean(0, np.float64) for each in some], 0) / (len(some) + 1)
    metrics = {"captions": len(wanted), "encoded": num_new}
    metrics["captions_cut"] = sum(int(parts[number].metrics["captions_cut"]) for number in used)
    details = {
        "mean": mean.round(5).tolist(),
        "anchors": anchors.encode(np.concatenate(some)) if len(some) == len(wanted) else None,
    }
    return replace(output, files=files, metrics=dict(metrics), details=details)


def _captions(tokens: Manifest) -> Iterator[list[str]]:
    for name, file in sorted(tokens.files.items()):
        if name.endswith(".parquet"):
            yield [caption for row in read_index(file)["captions"].to_pylist() for caption in row]


def _new_captions(tokens: Manifest, is_new: np.ndarray) -> Iterator[list[str]]:
    waiting: list[str] = []
    start = 0
    for shard in _captions(tokens):
        waiting += [shard[row] for row in np.flatnonzero(is_new[start : start + len(shard)])]
        start += len(shard)
        while len(waiting) >= _CAPTIONS_PER_PART:
            yield waiting[:_CAPTIONS_PER_PART]
            del waiting[:_CAPTIONS_PER_PART]
    if waiting:
        yield waiting


def _part_names(identity: str, root: str) -> list[str]:
    names = storage.list_names(storage.join(root, KINDS[_PART].folder))
    return [name for name in names if name.startswith(identity[:8])]


def _stored_parts(identity: str, root: str) -> list[Manifest]:
    uris = [storage.join(root, KINDS[_PART].folder, name) for name in _part_names(identity, root)]
    return [each for each in discard_damaged(uris) if each.inputs["encoder"] == identity]


def _entries(parts: list[Manifest]) -> np.ndarray:
    found = list(fetch.concurrently(lambda part: np.array(read_array(part.files[INDEX])), parts))
    for number, entries in enumerate(found):
        entries["part"] = number
    return np.concatenate([np.empty(0, ENTRY), *found])


class _Worker:
    def __init__(self, encoder: Encoder, identity: str, root: str, threads: int | None) -> None:
        import torch

        from models.text.frozen import FrozenEncoder

        if threads:
            torch.set_num_threads(threads)
        self._encoder = FrozenEncoder(encoder, "cuda" if torch.cuda.is_available() else "cpu")
        self._identity, self._root = identity, root

    def __call__(self, captions: list[str]) -> Manifest:
        """A part's key begins as its encoder's does, so that a listing finds that one's parts."""
        inputs = {"encoder": self._identity, "captions": digest(captions)}
        key = self._identity[:8] + stage_key(_PART, _VERSION, inputs, {})[8:]
        uri, states = storage.join(self._root, KINDS[_PART].folder, key), self._encoder(captions)
        entries = np.zeros(len(captions), ENTRY)
        entries["hash"], entries["count"] = caption_hashes(captions), [*map(len, states)]
        entries["start"] = np.cumsum(entries["count"]) - entries["count"]
        arrays = {INDEX: entries, _STATES: np.concatenate(states)}
        files = {name: store(uri, name, _npy(each)) for name, each in arrays.items()}
        metrics: dict[str, float] = {"captions_cut": self._encoder.tokenize(captions)[1]}
        return Manifest(uri, _PART, key, inputs, files=files, metrics=metrics).commit()


def _npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return buffer.getvalue()
