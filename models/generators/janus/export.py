"""A tuned Janus in the forms that other libraries read: `peft`'s adapter, or merged weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from ...io import lora
from ...io.loading import ModelFiles, create_generator
from ...io.published import HubRef, import_library, quiet
from ...io.weights import named_tensors


def write_peft_adapter(files: ModelFiles, folder: Path) -> None:
    """Write the files that `PeftModel.from_pretrained` reads, to go over the published base."""
    spec = files.spec
    assert spec.base and spec.lora
    base = HubRef.of(spec.base)
    tensors, layers = lora.for_peft(files.adapters())
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "r": spec.lora["rank"],
        "lora_alpha": spec.lora["alpha"],
        "target_modules": layers,
        "base_model_name_or_path": base.name,
        "revision": None if base.is_folder else base.revision,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))


@torch.no_grad()
def write_whole(files: ModelFiles, folder: Path) -> None:
    assert files.spec.base
    base = HubRef.of(files.spec.base)
    model = base.load_model()
    tensors = model.state_dict()
    tuned = files.merged_weights()
    for name, meta in named_tensors(create_generator(files.spec)).items():
        tensors[name].copy_(tuned.read(name, meta.shape))
    with quiet(import_library(base.library)):
        model.save_pretrained(folder)
        base.load("AutoProcessor", base.subfolder).save_pretrained(folder)
