"""Adapters to and from the files that other programs use, and a whole pipeline with one merged."""

import json
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ...errors import ModelError
from ...io import lora
from ...io.hub_client import first_line
from ...io.loading import ModelFiles, create_generator
from ...io.published import HubRef, import_library, quiet
from ...spec import ModelSpec, Reference
from .text import partial_pipeline, text_encoders
from .traits import PipelineTraits

ADAPTER_FILE = "pytorch_lora_weights.safetensors"
_IN_GENERATOR = "model."
_DOWN_NAMES = ("lora_A", "lora_down", "lora.down")
_OF_TEXT_ENCODERS = ("lora_te", "text_encoder")
_NOT_PLAIN_LORA = ("dora_scale", "lora_magnitude", "hada_", "lokr_", "oft_", ".diff")


def write_adapter(family: PipelineTraits, files: ModelFiles, folder: Path) -> None:
    """Write the adapter with `alpha / rank` multiplied in, which ComfyUI would not find."""
    settings = cast(Reference, files.spec.lora)
    scale = settings["alpha"] / settings["rank"]
    tensors: dict[str, Tensor] = {}
    for layer, (down, up) in lora.matrices(files.adapters()).items():
        tensors |= family.adapter_tensors(layer.removeprefix(_IN_GENERATOR), down, scale * up)
    metadata = {"format": "pt"}
    if files.spec.trigger:
        metadata["modelspec.trigger_phrase"] = files.spec.trigger
    save_file(tensors, folder / ADAPTER_FILE, metadata)


@torch.no_grad()
def write_pipeline(family: PipelineTraits, files: ModelFiles, folder: Path) -> None:
    """Write every component, one at a time, in the precision that it was published in."""
    spec = files.spec
    base = cast(Reference, spec.base)
    tuned = files.merged_weights()
    untuned = files.base_weights()
    denoiser = HubRef.of(base)
    with torch.device("meta"):
        model = cast(nn.Module, family.create(spec))
    for name, meta in model.state_dict().items():
        dtype = untuned.read(name, meta.shape).dtype
        model.load_state_dict({name: tuned.read(name, meta.shape).to(dtype)}, False, assign=True)
    with quiet(import_library("diffusers")), quiet(import_library("transformers")):
        cast(Any, model).model.save_pretrained(folder / denoiser.subfolder)
        cast(Any, model).scheduler().save_pretrained(folder / "scheduler")
        del model
        vae = HubRef.of(cast(Reference, spec.autoencoder.base))
        vae.load_model().save_pretrained(folder / vae.subfolder)
        for ref in text_encoders(cast(Reference, spec.text_encoder)):
            ref.load_model(dtype="auto").save_pretrained(folder / ref.subfolder)
            ref.load_tokenizer().save_pretrained(folder / ref.tokenizer_subfolder)
    (folder / "model_index.json").write_text(json.dumps(base["index"], indent=2) + "\n")


def read_adapter(
    family: PipelineTraits, spec: ModelSpec, file: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read another trainer's file. Return the `lora` of a `ModelSpec`, and its tensors.

    `diffusers` knows every trainer's names, so it loads the file into a denoiser without weights.
    The result is what that library would apply, in one rank and with any scale multiplied in.
    """
    generator: Any = create_generator(spec)
    denoiser = generator.model
    for module in denoiser.modules():
        for name, meta in module.named_parameters(recurse=False):
            nothing = torch.zeros(()).expand(meta.shape)  # It takes no memory.
            module.register_parameter(name, nn.Parameter(nothing, requires_grad=False))
    pipeline = partial_pipeline(family, **{family.components["denoiser"]: denoiser})
    _check_kind(file)
    try:
        with quiet(import_library("diffusers")):
            options = {"weight_name": file.name, "unet_config": denoiser.config}
            converted = pipeline.lora_state_dict(str(file.parent), **options)
            pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name="default")
    except Exception as error:  # Each of its converters has errors of its own.
        raise ModelError(
            f"{file} is no adapter for a {family.noun} ({first_line(error)})."
        ) from None

    found = {}
    for name, module in generator.named_modules():
        if "default" in getattr(module, "lora_A", ()):
            up = module.scaling["default"] * module.lora_B["default"].weight.detach().float()
            found[name] = module.lora_A["default"].weight.detach().float(), up
    # The library passes over the layers that it cannot place, with at most a warning.
    names = converted[0] if isinstance(converted, tuple) else converted
    num_layers = sum(any(each in name for each in _DOWN_NAMES) for name in names)
    if not found or len(found) < num_layers:
        raise ModelError(
            f"Only {len(found)} of the {num_layers} layers in {file} belong to this {family.noun}. "
            "Name the base that it was trained on."
        )
    rank = max(len(down) for down, _ in found.values())
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in found.items():  # Zeros change nothing, and training leaves them so.
        spare = rank - len(down)
        padded = F.pad(down.movedim(0, -1), (0, spare)).movedim(-1, 0)
        tensors |= lora.named(name, padded, F.pad(up.movedim(1, -1), (0, spare)).movedim(-1, 1))
    return {"rank": rank, "alpha": float(rank), "layers": list(found)}, tensors


def _check_kind(file: Path) -> None:
    """Refuse a file that would draw something else here than where it was made."""
    try:
        names = safe_open(file, "pt").keys()
    except Exception as error:
        raise ModelError(f"{file} is not a safetensors file ({first_line(error)}).") from None
    if any(name.startswith(_OF_TEXT_ENCODERS) for name in names):
        raise ModelError(
            f"{file} adapts the text encoder too, and Tessera adapts only the denoiser. Merge it "
            "into its pipeline with diffusers' fuse_lora, save that, and name the folder as hf:DIR."
        )
    if other := next(
        (name for name in names if any(each in name for each in _NOT_PLAIN_LORA)), None
    ):
        raise ModelError(
            f"{file} is not a plain LoRA, since it has {other}. Tessera reads no other."
        )
