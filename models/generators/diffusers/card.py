"""The lines of a model's card that load it in `diffusers` and ComfyUI."""

import json
from pathlib import Path
from typing import cast

from ...config import SamplingConfig
from ...spec import ModelSpec, Reference
from .traits import PipelineTraits

_WITH_DIFFUSERS = """\
With `diffusers`, in this folder:

```python
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained({source}, dtype=torch.bfloat16).to("cuda")
{adapter}image = pipe({arguments}).images[0]
```"""
_LOAD = 'pipe.load_lora_weights(".", weight_name="pytorch_lora_weights.safetensors")\n'
_WITH_COMFYUI = """

In ComfyUI, put `pytorch_lora_weights.safetensors` in `models/loras`, and load it over the base at a
strength of {strength:g}."""


def usage(
    family: PipelineTraits, spec: ModelSpec, prompt: str, sampling: SamplingConfig, is_merged: bool
) -> str:
    base = cast(Reference, spec.base)
    source = f'"{base["name"]}", revision="{base["revision"]}"'
    if Path(base["name"]).is_absolute():  # A card is for strangers, so it has no path.
        source = json.dumps(Path(base["name"]).name)
    if variant := base.get("variant"):
        source += f', variant="{variant}"'
    height, width = spec.shapes[0]
    values = {"prompt": " ".join(prompt.split()), "width": width, "height": height}
    values |= {"num_inference_steps": sampling.steps} | family.call_arguments(sampling.guidance)
    max_tokens = cast(Reference, spec.text_encoder)["max_tokens"]
    if max_tokens != family.max_text_tokens:
        values["max_sequence_length"] = max_tokens
    arguments = ", ".join(f"{name}={value!r}" for name, value in values.items())
    if is_merged:
        return _WITH_DIFFUSERS.format(source='"."', adapter="", arguments=arguments)
    strength = sampling.adapter_strength
    adapter = _LOAD if strength == 1 else f'{_LOAD}pipe.set_adapters("default_0", {strength:g})\n'
    lines = _WITH_DIFFUSERS.format(source=source, adapter=adapter, arguments=arguments)
    return lines + _WITH_COMFYUI.format(strength=strength)
