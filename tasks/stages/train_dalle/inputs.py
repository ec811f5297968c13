"""What a generator's training is made from: its text tokenizer, its description and its key."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from infra.storage.manifest import Manifest, digest
from models.spec import ModelSpec
from tasks.artifacts.bundles import autoencoder_of, content_digest, select, spec_of
from tasks.artifacts.keys import keyed
from tasks.artifacts.kinds import source
from tasks.artifacts.stored_models import StoredModel
from tasks.inference.anchor_captions import anchor_captions, anchor_captions_of
from tasks.jobs.stored_text import encode_text
from tasks.reporting import say
from tasks.stages.encode_text import choose_encoder, describe_encoder
from tasks.stages.train_dalle.config import DalleSettings, model_spec
from tasks.stages.train_dalle.tokenizer import prepare_tokenizer
from tasks.training.data.datasets import TokenDataset


@dataclass(frozen=True)
class TrainingInputs:
    spec: ModelSpec
    digests: dict[str, str]
    key_settings: dict[str, Any]
    """With the digests and the seed, these make the key."""
    sources: dict[str, str]


def training_inputs(
    root: str, tokens: Manifest, vae: Manifest, settings: DalleSettings, prompts: Sequence[str] = ()
) -> TrainingInputs:
    """Make the text tokenizer and the captions' states, unless they are stored already.

    `prompts` are those of the previews, which a pipeline's text encoder reads with the captions.
    """
    tokenizer = prepare_tokenizer(settings.text, tokens, root)
    parent = Manifest.load(settings.init) if settings.init else None
    inherited = spec_of(parent.files) if parent else None
    max_tokens = settings.text.max_tokens
    encoder = choose_encoder(
        settings.text.encoder, max_tokens, inherited.text_encoder if inherited else None, root
    )
    if not encoder and (num_cut := tokenizer.metrics["captions_cut"]):
        say(f"{num_cut} captions are cut to dalle.text.max_tokens={max_tokens}.", logging.WARNING)

    autoencoder = autoencoder_of(vae.files)
    buckets = TokenDataset(tokens, "train", autoencoder.latents).buckets()
    spec = model_spec(settings, autoencoder, inherited, encoder, buckets)
    spec.check()

    digests = {"tokens": tokens.key, "tokenizer": content_digest(tokenizer.files)}
    sources = {"tokens": tokens.uri, "vae": vae.uri, "tokenizer": tokenizer.uri}
    text: dict[str, float] = {"max_tokens": max_tokens}
    if parent:
        digests["parent"] = content_digest(select(parent.files))
        sources["parent"] = parent.uri
    if encoder:
        states = encode_text(encoder, root, tokens, prompts)
        encoder = describe_encoder(encoder, states)
        encoder["anchor_captions"] = _captions_behind(encoder, tokens, states, parent, root)
        digests["text_encoder"] = states.inputs["encoder"]
        sources["text"] = states.uri
        text["encoder_noise"] = float(settings.text.encoder_noise)
    shards = source(tokens, "shards")
    if trigger := shards and shards.details["config"].get("trigger"):
        digests["trigger"] = digest(trigger)
        spec = replace(spec, trigger=trigger)
    spec = replace(
        spec,
        text_size=int(tokenizer.metrics["vocab_size"]),
        longest_caption=int(tokenizer.metrics["longest_caption"]),
        text_encoder=encoder,
    )
    return TrainingInputs(spec, digests, keyed(settings) | {"text": text}, sources)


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
