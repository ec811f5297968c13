"""A fine-tuned model in forms that other libraries read: `peft`'s adapter, or merged weights."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from infra import storage
from infra.storage.manifest import File, store
from models.config import CAVEATS
from models.io import lora
from models.io.loading import ModelFiles, create_generator
from models.io.published import HubRef, import_library, quiet
from models.io.weights import (
    Parts,
    index_name,
    named_tensors,
    piece_name,
    write_piece,
)
from tasks.artifacts.bundles import keep_description, locator, select
from tasks.artifacts.stored_models import StoredModel


def write_peft_adapter(stored: StoredModel, folder: Path) -> None:
    """Write the files that `PeftModel.from_pretrained` reads, to go over the published base."""
    spec = stored.spec
    assert spec.base and spec.lora
    base = HubRef.of(spec.base)
    tensors, layers = lora.for_peft(ModelFiles(locator(stored.files)).adapters())
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "r": spec.lora["rank"],
        "lora_alpha": spec.lora["alpha"],
        "target_modules": layers,
        "base_model_name_or_path": base.name,
        "revision": None if base.is_folder else base.revision,
    }
    storage.write_json(str(folder / "adapter_config.json"), config)


@torch.no_grad()
def write_published(stored: StoredModel, folder: Path) -> None:
    """Write the whole base with the tuned weights in it, as its own library saves it."""
    assert stored.spec.base
    base = HubRef.of(stored.spec.base)
    model = base.load_model()
    tensors = model.state_dict()
    tuned = ModelFiles(locator(stored.files)).weights()
    for name, meta in named_tensors(create_generator(stored.spec)).items():
        tensors[name].copy_(tuned.read(name, meta.shape))
    with quiet(import_library(base.library)):
        model.save_pretrained(folder)
        base.load("AutoProcessor", base.subfolder).save_pretrained(folder)


def merged_files(stored: StoredModel, scratch: Path) -> dict[str, File]:
    """Return the files of one of Tessera's own models, with its adapters merged in."""
    weights = ModelFiles(locator(stored.files)).weights()
    piece = scratch / piece_name("transformer", 0)
    # Each tensor is stored whole, as one part that starts at the origin.
    tensors: dict[str, Parts] = {
        name: (meta.shape, [([0] * meta.ndim, weights.read(name, meta.shape))])
        for name, meta in named_tensors(create_generator(stored.spec)).items()
    }
    contents: dict[str, bytes | Path] = {
        index_name("transformer"): storage.to_json(write_piece(tensors, piece)),
        piece.name: piece,
    }
    own = {name: store(str(scratch), name, content) for name, content in contents.items()}
    return (
        select(stored.files, "vae", "tokenizer", CAVEATS)
        | own
        | keep_description(replace(stored.spec, lora=None))
    )
