"""What a generator's training is made from: its text tokenizer, its description and its key."""

import logging
from dataclasses import dataclass
from typing import Any

from infra.storage.manifest import Manifest
from models.config import VaeConfig, describe
from tasks.artifacts.bundles import content_digest, description_of, select, vae_digest
from tasks.artifacts.keys import keyed
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.anchor_captions import anchor_captions, anchor_captions_of
from tasks.reporting import say
from tasks.stages.encode_text import choose_encoder, describe_encoder, encode_text
from tasks.stages.train_dalle.config import DalleSettings, provenance, vocabulary_for
from tasks.stages.train_dalle.tokenizer import prepare_tokenizer


@dataclass(frozen=True)
class TrainingInputs:
    description: dict[str, Any]
    """The generator's, with its pins."""
    digests: dict[str, str]
    key_settings: dict[str, Any]
    """With the digests and the seed, these make the key."""
    sources: dict[str, str]


def training_inputs(
    root: str, tokens: Manifest, vae: Manifest, settings: DalleSettings
) -> TrainingInputs:
    """Make the text tokenizer and the captions' states, unless they are stored already."""
    tokenizer = prepare_tokenizer(settings.text, tokens, root)
    parent = Manifest.load(settings.init) if settings.init else None
    inherited = description_of(parent.files, "transformer") if parent else {}
    max_tokens = settings.text.max_tokens
    encoder = choose_encoder(settings.text.encoder, max_tokens, inherited.get("text_encoder"), root)
    if not encoder and (num_cut := tokenizer.metrics["captions_cut"]):
        say(f"{num_cut} captions are cut to dalle.text.max_tokens={max_tokens}.", logging.WARNING)

    vae_description = description_of(vae.files, "vae")
    vae_config = VaeConfig(**vae_description["model"])
    text_size = int(tokenizer.metrics["vocab_size"])
    description: dict[str, Any] = {
        "model": describe(settings.model),
        "vocabulary": vocabulary_for(vae_config, vae_description["image"], settings, text_size),
        "max_text_tokens": max_tokens,
        "longest_caption": tokenizer.metrics["longest_caption"],
        "tasks": list(settings.tasks.shares()),
        "vae": vae_digest(vae),
    }
    description |= provenance(settings, inherited)

    digests = {"tokens": tokens.key, "tokenizer": content_digest(tokenizer.files)}
    sources = {"tokens": tokens.uri, "vae": vae.uri, "tokenizer": tokenizer.uri}
    text: dict[str, float] = {"max_tokens": max_tokens}
    if parent:
        digests["parent"] = content_digest(select(parent.files))
        sources["parent"] = parent.uri
    if encoder:
        states = encode_text(encoder, tokens, root)
        encoder = describe_encoder(encoder, states)
        encoder["anchor_captions"] = _captions_behind(encoder, tokens, states, parent, root)
        description["text_encoder"] = encoder
        description["vocabulary"]["text_shape"] = encoder["shape"]
        digests["text_encoder"] = states.inputs["encoder"]
        sources["text"] = states.uri
        text["encoder_noise"] = float(settings.text.encoder_noise)
    return TrainingInputs(description, digests, keyed(settings) | {"text": text}, sources)


def _captions_behind(
    encoder: dict[str, Any], tokens: Manifest, states: Manifest, parent: Manifest | None, root: str
) -> dict[str, list[str]]:
    """A model that reads prompts in terms of a few captions keeps them, in order to name them."""
    if not encoder["anchors"]:
        return {}
    inherited = {}
    if parent:
        stored = StoredModel(parent.details["origin"], parent.files, {})
        inherited = anchor_captions_of(stored, root)
    return inherited | anchor_captions(tokens, states)
