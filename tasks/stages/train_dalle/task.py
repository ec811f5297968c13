"""The flow's side of the stage: the text tokenizer, the model's description and the key."""

import json
import logging
from typing import Any

from infra.errors import UserError
from infra.storage.manifest import Manifest
from models.config import SamplingConfig, VaeConfig, describe
from tasks.artifacts.bundles import content_digest, select, vae_digest
from tasks.artifacts.keys import keyed
from tasks.jobs.job import Job
from tasks.jobs.launch import Context, run_job
from tasks.reporting import say
from tasks.stages.base import StageResult, Stopwatch, stage_task
from tasks.stages.encode_text import choose_encoder, describe_encoder, encode_text
from tasks.stages.train_dalle.config import (
    DalleSettings,
    DalleSpec,
    PreviewConfig,
    provenance,
    vocabulary_for,
)
from tasks.stages.train_dalle.tokenizer import prepare_tokenizer


@stage_task
def train_dalle(
    context: Context,
    tokens_uri: str,
    vae_uri: str,
    settings: DalleSettings,
    evaluate: PreviewConfig,
    sampling: SamplingConfig,
) -> StageResult:
    """`settings` are as `parents.inherit` gives them. The last two shape only the previews."""
    stopwatch = Stopwatch("train_dalle")
    tokens, vae = Manifest.load(tokens_uri, "tokens"), Manifest.load(vae_uri, "vae")
    job = dalle_job(context, tokens, vae, settings, evaluate, sampling)
    family = "flow model" if settings.model.type == "flow" else "transformer"
    output, ran = run_job(job, f"Training the {family}", context)
    return stopwatch.result(output, ran, "steps", "loss", "parameters")


def dalle_job(
    context: Context,
    tokens: Manifest,
    vae: Manifest,
    settings: DalleSettings,
    evaluate: PreviewConfig,
    sampling: SamplingConfig,
) -> Job:
    if tokens.inputs["vae"] != vae_digest(vae):
        raise UserError(
            f"The tokens at {tokens.uri} were made by another VAE than the one at {vae.uri}, "
            "which would draw nonsense from them. Encode the data with this VAE."
        )
    tokenizer = prepare_tokenizer(settings.text, tokens, context.root)
    parent = Manifest.load(settings.init) if settings.init else None
    inherited = json.loads(parent.files["transformer.json"].read()) if parent else {}
    encoder = choose_encoder(
        settings.text.encoder, settings.text.max_tokens, inherited.get("text_encoder")
    )
    if not encoder and (num_cut := tokenizer.metrics["captions_cut"]):
        limit = settings.text.max_tokens
        say(f"{num_cut} captions are cut to dalle.text.max_tokens={limit}.", logging.WARNING)
    description = json.loads(vae.files["vae.json"].read())
    vae_config, text_size = VaeConfig(**description["model"]), int(tokenizer.metrics["vocab_size"])
    transformer: dict[str, Any] = {
        "model": describe(settings.model),
        "vocabulary": vocabulary_for(vae_config, description["image"], settings, text_size),
        "max_text_tokens": settings.text.max_tokens,
        "longest_caption": tokenizer.metrics["longest_caption"],
        "tasks": list(settings.tasks.shares()),
        "vae": vae_digest(vae),
    }
    inputs = {"tokens": tokens.key, "tokenizer": content_digest(tokenizer.files)}
    sources = {"tokens": tokens.uri, "vae": vae.uri, "tokenizer": tokenizer.uri}
    text: dict[str, float] = {"max_tokens": settings.text.max_tokens}
    if parent:
        inputs["parent"], sources["parent"] = content_digest(select(parent.files)), parent.uri
    transformer |= provenance(settings, inherited)
    if encoder:
        states = encode_text(encoder, tokens, context.root)
        transformer["text_encoder"] = describe_encoder(encoder, states)
        transformer["vocabulary"]["text_shape"] = encoder["shape"]
        inputs["text_encoder"], sources["text"] = states.inputs["encoder"], states.uri
        text["encoder_noise"] = float(settings.text.encoder_noise)
    key_settings = keyed(settings) | {"text": text}
    spec = DalleSpec(settings, evaluate, sampling, transformer)
    return context.job(spec, inputs, key_settings, sources)
