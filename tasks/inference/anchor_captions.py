"""Naming the training captions in terms of which a model reads its prompts.

A model with a frozen text encoder and few captions moves each prompt's states towards those of its
captions, which are called anchors. A bundle needs the captions' text to say which one it drew.
"""

import contextlib

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.text import anchors
from tasks.artifacts.kinds import source
from tasks.artifacts.lineage import ancestry
from tasks.artifacts.stored_models import StoredModel
from tasks.data.shards import read_index
from tasks.training.data.text_states import StoredStates


def anchor_captions(tokens: Manifest, states: Manifest) -> dict[str, list[str]]:
    """Return each distinct caption of a dataset, with the names of its stored states."""
    captions: set[str] = set()
    for name, file in tokens.files.items():
        if name.endswith(".parquet"):
            captions.update(read_index(file)["captions"].combine_chunks().flatten().to_pylist())
    lookup = StoredStates(states.files)
    found = {caption: lookup(caption) for caption in sorted(captions)}
    return {caption: anchors.names_of(own) for caption, own in found.items() if own is not None}


def anchor_captions_of(model: StoredModel, root: str | None = None) -> dict[str, list[str]]:
    """Return a model's own record of them, or else what its training data still tell."""
    encoder = model.spec.text_encoder
    if not encoder or not encoder["anchors"]:
        return {}
    if "anchor_captions" in encoder:
        return encoder["anchor_captions"]
    captions: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, UserError):  # A model is of use without its data.
        for generation in ancestry(model.uri, root):
            states = generation.dalle and source(generation.dalle, "text")
            if generation.tokens and states:
                captions |= anchor_captions(generation.tokens, states)
    return dict(sorted(captions.items()))
