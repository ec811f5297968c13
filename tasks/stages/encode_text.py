"""The encode_text stage: a frozen text encoder reads each distinct caption, once.

States are stored in parts of a few thousand captions, in the order of the shards, so that training
reads few parts at a time. Any later dataset uses the parts that hold its captions.
"""

import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from infra.storage import fetch
from infra.storage.manifest import Manifest, digest, stage_key, store
from models.io.published import HubRef
from models.text import anchors
from models.text.kinds import TEXT_ENCODERS, describe_text_encoder
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.migrations.commit_keys import text_encoder_in_stored_keys
from tasks.artifacts.outputs import discard_damaged, find_intact
from tasks.artifacts.parts import OutputFolder, commit_part, complete_parts
from tasks.artifacts.pretrained import check_safetensors, pin_transformers, read_licence
from tasks.data.shards import read_index
from tasks.jobs.encoder_workers import describe_workers, encoder_workers
from tasks.jobs.stage_tasks import Stopwatch
from tasks.reporting import say, stage_progress
from tasks.training.data.text_states import (
    ENTRY,
    INDEX,
    StoredStates,
    caption_hashes,
    part_name,
    read_array,
)

_VERSION = 1
_PART_KIND = "text-states"
_STATES = "states.npy"
_PREFIX_LENGTH = 8  # A part's key begins as its encoder's identity does.
_CAPTIONS_PER_PART = 2048
_CAPTIONS_FOR_THE_MEAN = 1024
_IDENTITY = ("subfolder", "architecture", "pooling", "max_tokens")

Encoder = dict[str, Any]
"""The "text_encoder" of a generator's description."""

_warn = functools.partial(say, level=logging.WARNING)


def choose_encoder(
    name: str | None, max_tokens: int, inherited: Encoder | None, root: str
) -> Encoder | None:
    """Return the encoder to train with. A parent's stays, since its weights read no other."""
    if not name:
        return inherited
    wanted = pin_encoder(name, max_tokens)
    ref = HubRef.of(wanted)
    if inherited:
        parents = HubRef.of(inherited)
        if ref.revision != parents.revision and not ref.is_same_model(parents):
            _warn(f"The parent's text encoder holds, which is {parents.name}.")
        return inherited
    # A folder's revision is its digest, so its keys have always been the same.
    if ref.is_folder or _begun_parts(_identity(wanted), root):
        return wanted
    del wanted["digest"]
    return wanted | text_encoder_in_stored_keys(ref, root).as_json()


def pin_encoder(name: str, max_tokens: int) -> Encoder:
    """Describe the encoder that `NAME` or `NAME#SUBFOLDER` means, and check that it can be used."""
    name, _, subfolder = name.removeprefix("hf:").partition("#")
    ref = pin_transformers(name, subfolder, TEXT_ENCODERS)
    check_safetensors(ref)
    ref.load_tokenizer()  # It may lack a padding token, or a package.
    usage = describe_text_encoder(ref.config, ref.read_json("1_Pooling/config.json"), max_tokens)
    return ref.as_json() | usage | {"licence": read_licence(ref.files())}


def encode_text(encoder: Encoder, tokens: Manifest, root: str) -> Manifest:
    """Return the output that has the states of every caption in `tokens`."""
    stopwatch = Stopwatch("encode_text")
    inputs = {"encoder": _identity(encoder), "captions": tokens.inputs["captions"]}
    wanted = OutputFolder(root, "text").describe(stage_key("text", _VERSION, inputs, {}), inputs)
    output, ran = find_intact(wanted.uri, _warn)
    if output is None:
        output = _make(wanted, encoder, tokens, root).commit()
    stopwatch.result(output, ran, "captions", "encoded")
    if num_cut := output.metrics["captions_cut"]:
        _warn(f"{num_cut} captions are cut to the text encoder's {encoder['max_tokens']} tokens.")
    return output


def describe_encoder(encoder: Encoder, states: Manifest) -> Encoder:
    """Add what the captions in `states` decide. An inherited encoder keeps mean and whitening."""
    own = states.details["anchors"]
    defaults = {"mean": states.details["mean"], "whitened": own}
    known = anchors.union(encoder.get("anchors", own), own, encoder["shape"][1])
    return defaults | encoder | {"anchors": known}


def _identity(encoder: Encoder) -> str:
    """Hash all that decides a caption's states."""
    version = encoder.get("digest", encoder["revision"])
    return digest([version, *(encoder[key] for key in _IDENTITY)])


def _make(output: Manifest, encoder: Encoder, tokens: Manifest, root: str) -> Manifest:
    # Find the first occurrence of each caption that no stored part has, and encode those.
    hashes = np.concatenate([caption_hashes(shard) for shard in _captions_by_shard(tokens)])
    distinct, first_rows = np.unique(hashes, return_index=True)
    identity = output.inputs["encoder"]
    stored = discard_damaged(_begun_parts(identity, root))
    parts = [part for part in stored if part.inputs["encoder"] == identity]
    is_new = np.zeros(len(hashes), bool)
    is_new[first_rows[~np.isin(distinct, _index_of(parts)["hash"])]] = True
    num_new = int(is_new.sum())
    if num_new:
        parts += _encode(_new_captions(tokens, is_new), num_new, encoder, root)

    # The output is an index, sorted by hash, into the parts that hold its captions.
    index = _index_of(parts)
    index = index[np.unique(index["hash"], return_index=True)[1]]
    index = index[np.isin(index["hash"], distinct)]
    used = np.unique(index["part"]).tolist()
    files = {part_name(number): parts[number].files[_STATES] for number in used}
    files[INDEX] = store(output.uri, INDEX, to_npy(index))

    found = map(StoredStates(files).by_hash, distinct[:_CAPTIONS_FOR_THE_MEAN])
    states = [each for each in found if each is not None]
    # Training takes the mean away. Dividing by one more leaves something of a lone caption.
    mean = np.sum([each.mean(0, np.float64) for each in states], 0) / (len(states) + 1)
    has_all_states = len(states) == len(distinct)
    details = {
        "mean": mean.round(5).tolist(),
        "anchors": anchors.encode(np.concatenate(states)) if has_all_states else None,
    }
    metrics: dict[str, float] = {
        "captions": len(distinct),
        "encoded": num_new,
        "captions_cut": sum(parts[number].metrics["captions_cut"] for number in used),
    }
    return replace(output, files=files, metrics=metrics, details=details)


def _encode(groups: Iterator[list[str]], total: int, encoder: Encoder, root: str) -> list[Manifest]:
    """Store a part for each group of captions. There are `total` captions in all."""
    say(f"Encoding {total:,} captions on {describe_workers()}, in fp32.")
    counts = itertools.count(_CAPTIONS_PER_PART, _CAPTIONS_PER_PART)
    with stage_progress("Encoding captions") as progress:
        return complete_parts(
            groups,
            functools.partial(_Worker, encoder, root),
            spread=encoder_workers([HubRef.of(encoder).config]),
            on_result=lambda _: progress(min(next(counts), total), total),
        ).results


def _captions_by_shard(tokens: Manifest) -> Iterator[list[str]]:
    for name, file in sorted(tokens.files.items()):
        if name.endswith(".parquet"):
            yield [caption for row in read_index(file)["captions"].to_pylist() for caption in row]


def _new_captions(tokens: Manifest, is_new: np.ndarray) -> Iterator[list[str]]:
    """Yield the captions that `is_new` marks, a part's worth at a time."""
    every = itertools.chain.from_iterable(_captions_by_shard(tokens))
    new = itertools.compress(every, is_new)
    while group := list(itertools.islice(new, _CAPTIONS_PER_PART)):
        yield group


def _begun_parts(identity: str, root: str) -> list[str]:
    return OutputFolder(root, _PART_KIND).begun([identity[:_PREFIX_LENGTH]])


def _index_of(parts: list[Manifest]) -> np.ndarray:
    """Join the parts' own indexes into one, in which each entry has the number of its part."""
    indexes = list(fetch.concurrently(lambda part: np.array(read_array(part.files[INDEX])), parts))
    for number, index in enumerate(indexes):
        index["part"] = number
    return np.concatenate([np.empty(0, ENTRY), *indexes])


class _Worker:
    """Holds the encoder, and stores the states of a group of captions as a part."""

    def __init__(self, encoder: Encoder, root: str) -> None:
        from models.io.loading import choose_device
        from models.text.frozen import FrozenEncoder

        self._encoder = FrozenEncoder(encoder, choose_device("auto"))
        self._identity = _identity(encoder)
        self._folder = OutputFolder(root, _PART_KIND)

    def __call__(self, captions: list[str]) -> Manifest:
        states = self._encoder(captions)
        index = np.zeros(len(captions), ENTRY)
        index["hash"] = caption_hashes(captions)
        index["count"] = [len(each) for each in states]
        index["start"] = np.cumsum(index["count"]) - index["count"]
        inputs = {"encoder": self._identity, "captions": digest(captions)}
        key = stage_key(_PART_KIND, _VERSION, inputs, {})
        part = self._folder.describe(key, inputs, prefix=self._identity[:_PREFIX_LENGTH])
        files = {INDEX: to_npy(index), _STATES: to_npy(np.concatenate(states))}
        _, num_cut = self._encoder.tokenize(captions)
        return commit_part(part, files, captions_cut=num_cut)
