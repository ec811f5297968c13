"""One of Tessera's own models with its adapters merged in."""

from dataclasses import replace
from pathlib import Path

from infra.storage.manifest import File
from models.config import CAVEATS
from models.io.loading import ModelFiles, create_generator
from models.io.weights import named_tensors
from tasks.artifacts.bundles import keep_description, keep_tensors, locator, select
from tasks.artifacts.stored_models import StoredModel


def merged_files(stored: StoredModel, scratch: Path) -> dict[str, File]:
    """Return the files of one of Tessera's own models, with its adapters merged in."""
    weights = ModelFiles(locator(stored.files)).merged_weights()
    shapes = named_tensors(create_generator(stored.spec)).items()
    tensors = {name: weights.read(name, meta.shape) for name, meta in shapes}
    own = keep_tensors("transformer", tensors, scratch)
    return (
        select(stored.files, "vae", "tokenizer", CAVEATS)
        | own
        | keep_description(replace(stored.spec, lora=None))
    )
