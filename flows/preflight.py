"""Checks that cost nothing, made before any work is paid for."""

import uuid
from typing import Literal, get_args

from flows.config import RunConfig
from infra import storage
from infra.errors import UserError
from tasks.stored_models import find_model
from tasks.tokenizer import fetch_tokenizer

Stage = Literal["shard", "train_vae", "encode", "train_dalle", "evaluate", "register"]
STAGES = get_args(Stage)


def check(run: RunConfig, until: str) -> None:
    if until not in STAGES:
        raise UserError(f"There is no stage {until}. The stages are {', '.join(STAGES)}.")
    if not run.data.source:
        raise UserError("No data were given. Add --data SOURCE, or set data.source.")
    probe = storage.join(run.root, f".probe-{uuid.uuid4().hex}")
    try:
        storage.write_bytes(probe, b"")
        storage.remove(probe)
    except OSError as error:
        raise UserError(f"Cannot write to {run.root}: {error}. Set another `storage`.") from error
    if run.vae.reuse:
        find_model(run.vae.reuse)
    if run.dalle.text.tokenizer and STAGES.index(until) >= STAGES.index("train_dalle"):
        fetch_tokenizer(run.dalle.text.tokenizer, run.root)
