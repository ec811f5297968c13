"""A fine-tuned model in forms that other libraries read: `peft`'s adapter, or merged weights."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from infra import storage
from infra.storage.manifest import File, store
from models.config import CAVEATS
from models.io import lora
from models.io.loading import empty_transformer, open_weights
from models.io.published import HubRef, import_library, quiet
from models.io.weights import (
    Parts,
    StoredTensors,
    index_name,
    named_tensors,
    piece_name,
    write_piece,
)
from tasks.artifacts.bundles import locator, select
from tasks.artifacts.stored_models import StoredModel


def write_peft_adapter(stored: StoredModel, folder: Path) -> None:
    """For `PeftModel.from_pretrained`, over the published base."""
    description = stored.describe("transformer")
    base, settings = HubRef.of(description["base"]), description["lora"]
    tensors, layers = lora.for_peft(StoredTensors(lora.STORED_AS, locator(stored.files)))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "r": settings["rank"], "lora_alpha": settings["alpha"]}
    config |= {"target_modules": layers, "base_model_name_or_path": base.name}
    config["revision"] = None if base.is_folder else base.revision
    storage.write_json(str(folder / "adapter_config.json"), config)


@torch.no_grad()
def write_published(stored: StoredModel, folder: Path) -> None:
    """The whole base with the tuned weights in it, as its own library saves it."""
    base = HubRef.of(stored.describe("transformer")["base"])
    model, locate = base.load_model(), locator(stored.files)
    tuned, tensors = open_weights("transformer", locate), model.state_dict()
    for name, meta in named_tensors(empty_transformer(locate)).items():
        tensors[name].copy_(tuned.read(name, meta.shape))
    with quiet(import_library(base.library)):
        model.save_pretrained(folder)
        base.load("AutoProcessor", base.subfolder).save_pretrained(folder)


def merged_files(stored: StoredModel, scratch: Path) -> dict[str, File]:
    """The files of one of Tessera's own models, as if it had been fine-tuned without adapters."""
    locate, description = locator(stored.files), stored.describe("transformer")
    weights, piece = open_weights("transformer", locate), scratch / piece_name("transformer", 0)
    tensors: dict[str, Parts] = {
        name: (meta.shape, [([0] * meta.ndim, weights.read(name, meta.shape))])
        for name, meta in named_tensors(empty_transformer(locate)).items()
    }
    del description["lora"]
    contents: dict[str, bytes | Path] = {
        index_name("transformer"): storage.to_json(write_piece(tensors, piece)),
        "transformer.json": storage.to_json(description),
        piece.name: piece,
    }
    own = {name: store(str(scratch), name, content) for name, content in contents.items()}
    return select(stored.files, "vae", "tokenizer", CAVEATS) | own
