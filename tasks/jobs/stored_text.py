"""The encode_text stage: a frozen text encoder reads each distinct caption, once.

States are stored in parts of up to a few thousand captions, in the order of the shards, so that
training reads few parts at a time. Any later dataset uses the parts that hold its captions.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infra.storage import fetch
from infra.storage.manifest import Manifest, digest, stage_key, store
from infra.storage.room import check_room
from models.generators import family_named
from models.io.published import HubRef
from models.spec import ModelSpec
from models.text import anchors
from tasks.artifacts.arrays import to_npy
from tasks.artifacts.outputs import discard_damaged, find_intact
from tasks.artifacts.parts import OutputFolder, commit_part, complete_parts
from tasks.data.shards import read_index
from tasks.jobs.encoder_workers import describe_workers, encoder_workers
from tasks.jobs.stage_tasks import Stopwatch
from tasks.reporting import say, stage_progress, warn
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
_BYTES_PER_PART = 2**28
_CHARACTERS_PER_TOKEN = 3  # Fewer than in English, so that an estimate errs on the safe side.
_CAPTIONS_FOR_THE_MEAN = 1024
_IDENTITY = ("subfolder", "architecture", "pooling", "max_tokens")

Encoder = dict[str, Any]
"""The "text_encoder" of a generator's description."""
Texts = Callable[[], Iterator[list[str]]]
"""Yields the texts to encode, some at a time, and the same at every call."""


def encode_text(
    encoder: Encoder, root: str, tokens: Manifest | None, prompts: Sequence[str] = ()
) -> Manifest:
    """Return the output that has the states of every caption in `tokens`.

    A pipeline's encoder is too large to load beside its denoiser, so it also reads `prompts`.
    """
    stopwatch = Stopwatch("encode_text")
    output, ran = _states(encoder, root, tokens, prompts)
    stopwatch.result(output, ran, "captions", "encoded")
    if num_cut := output.metrics["captions_cut"]:
        warn(f"{num_cut} captions are cut to the text encoder's {encoder['max_tokens']} tokens.")
    return output


def text_for_job(
    spec: ModelSpec, root: str, tokens: Manifest | None, prompts: Sequence[str]
) -> dict[str, str]:
    """Store the states that a job will need, if the model is a pipeline. Return its source."""
    encoder = spec.text_encoder
    if encoder is None or not _family_of(encoder):
        return {}
    return {"text": _states(encoder, root, tokens, prompts)[0].uri}


def _states(
    encoder: Encoder, root: str, tokens: Manifest | None, prompts: Sequence[str]
) -> tuple[Manifest, bool]:
    """Return the stored states, and whether anything had to be done for them."""
    captions = tokens.inputs["captions"] if tokens else ""
    inputs = {"encoder": identity_of(encoder), "captions": captions}
    extra = []
    if family := _family_of(encoder):
        extra = sorted({str(family.blank_prompt), *prompts})
        inputs["prompts"] = digest(extra)
    wanted = OutputFolder(root, "text").describe(stage_key("text", _VERSION, inputs, {}), inputs)
    output, ran = find_intact(wanted.uri, warn)
    if output is None:
        groups = functools.partial(_texts_by_shard, tokens, extra)
        output = _make(wanted, encoder, groups, root).commit()
    return output, ran


def bytes_per_caption(encoder: Encoder, length: float = math.inf) -> int:
    """Estimate the room that the states of a caption with so many characters take."""
    most_states, width = encoder["shape"]
    if not getattr(_family_of(encoder), "pads_prompts", False):
        most_states = min(most_states, 8 + length / _CHARACTERS_PER_TOKEN)
    return round(2 * most_states * width)


def _family_of(encoder: Encoder) -> Any:
    """Return the family that brings this encoder, if any does."""
    return family_named(encoder["family"]) if "family" in encoder else None


def identity_of(encoder: Encoder) -> str:
    """Hash all that decides a caption's states."""
    version = encoder.get("digest", encoder["revision"])
    others = [each["digest"] for each in encoder.get("others", ())]
    own = [encoder["family"], *others] if "family" in encoder else []
    return digest([version, *(encoder[key] for key in _IDENTITY), *own])


def _make(output: Manifest, encoder: Encoder, texts: Texts, root: str) -> Manifest:
    # Find the first occurrence of each caption that no stored part has, and encode those.
    hashes = np.concatenate([caption_hashes(shard) for shard in texts()])
    distinct, first_rows = np.unique(hashes, return_index=True)
    identity = output.inputs["encoder"]
    stored = discard_damaged(begun_parts(identity, root))
    parts = [part for part in stored if part.inputs["encoder"] == identity]
    is_new = np.zeros(len(hashes), bool)
    is_new[first_rows[~np.isin(distinct, _index_of(parts)["hash"])]] = True
    num_new = int(is_new.sum())
    if num_new:
        num_bytes = sum(bytes_per_caption(encoder, len(each)) for each in _new(texts, is_new))
        remedy = "Lower dalle.text.max_tokens, free some room with `tessera gc`"
        check_room(root, num_bytes, f"The states of {num_new:,} captions", remedy)
        parts += _encode(_new(texts, is_new), num_new, encoder, root)

    # The output is an index, sorted by hash, into the parts that hold its captions.
    index = _index_of(parts)
    index = index[np.unique(index["hash"], return_index=True)[1]]
    index = index[np.isin(index["hash"], distinct)]
    used = np.unique(index["part"]).tolist()
    files = {part_name(number): parts[number].files[_STATES] for number in used}
    files[INDEX] = store(output.uri, INDEX, to_npy(index))

    details = {} if _family_of(encoder) else _statistics(StoredStates(files), distinct)
    metrics: dict[str, float] = {
        "captions": len(distinct),
        "encoded": num_new,
        "captions_cut": sum(parts[number].metrics["captions_cut"] for number in used),
    }
    return replace(output, files=files, metrics=metrics, details=details)


def _statistics(stored: StoredStates, hashes: np.ndarray) -> dict[str, Any]:
    """Find the mean state, and keep all the states as anchors if they are few."""
    found = map(stored.by_hash, hashes[:_CAPTIONS_FOR_THE_MEAN])
    states = [each for each in found if each is not None]
    # Training takes the mean away. Dividing by one more leaves something of a lone caption.
    mean = np.sum([each.mean(0, np.float64) for each in states], 0) / (len(states) + 1)
    has_all_states = len(states) == len(hashes)
    return {
        "mean": mean.round(5).tolist(),
        "anchors": anchors.encode(np.concatenate(states)) if has_all_states else None,
    }


def _encode(captions: Iterator[str], total: int, encoder: Encoder, root: str) -> list[Manifest]:
    """Store the captions' states in parts. There are `total` captions in all."""
    say(f"Encoding {total:,} captions on {describe_workers()}.")
    size = min(_CAPTIONS_PER_PART, math.ceil(_BYTES_PER_PART / bytes_per_caption(encoder)))
    groups = iter(lambda: list(itertools.islice(captions, size)), [])
    counts = itertools.count(size, size)
    with stage_progress("Encoding captions") as progress:
        return complete_parts(
            groups,
            functools.partial(_Worker, encoder, root),
            spread=encoder_workers([HubRef.of(encoder).config.get_text_config()]),
            on_result=lambda _: progress(min(next(counts), total), total),
        ).results


def _texts_by_shard(tokens: Manifest | None, extra: list[str]) -> Iterator[list[str]]:
    for name, file in sorted(tokens.files.items()) if tokens else ():
        if name.endswith(".parquet"):
            yield [caption for row in read_index(file)["captions"].to_pylist() for caption in row]
    yield extra


def _new(texts: Texts, is_new: np.ndarray) -> Iterator[str]:
    return itertools.compress(itertools.chain.from_iterable(texts()), is_new)


def begun_parts(identity: str, root: str) -> list[str]:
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
        from models.io.devices import choose_device
        from models.io.loading import create_frozen_encoder

        self._encoder = create_frozen_encoder(encoder, choose_device("auto"))
        self._identity = identity_of(encoder)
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
