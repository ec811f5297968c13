"""The formats of a bundle. Older ones are upgraded here as they are opened, and nowhere else."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ModelError
from ..generators import family_named
from ..latents import LatentSpec

BUNDLE_FORMAT = 3

ALWAYS_STATED = {
    "VaeConfig": "stages stack_factor quantizer levels num_codes code_dim hard eval_hard "
    "temperature temperature_start anneal_steps kl_weight",
    "SamplingConfig": "guidance temperature top_k top_p",
}
"""The settings of format 1, which stored digests include even at their defaults."""


def check_format(contents: Mapping[str, Any], where: str) -> None:
    """Raise if a `bundle.json` or a description is from a newer Tessera."""
    if contents.get("format", 1) > BUNDLE_FORMAT:
        raise ModelError(
            f"{where} has bundle format {contents['format']}, and this Tessera reads up to "
            f"{BUNDLE_FORMAT}. Upgrade Tessera to open it."
        )


def upgrade(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the description of a generator in the present format."""
    check_format(description, "This model")
    values = dict(description)
    if "format" in values:
        return values
    # Formats 1 and 2 repeated what the autoencoder's description says of the latents.
    values["text_size"] = values.pop("vocabulary")["text_size"]
    values.pop("vae", None)
    values["has_base_weights"] = values.pop("weights", None) == "base"
    values["model"] = upgrade_settings(values["model"])
    return values | {"format": BUNDLE_FORMAT}


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 gave every generator every family's settings. Keep those of its own."""
    kind = settings.get("type", "transformer")
    return family_named(kind).own_settings(settings) | {"type": kind}


def stated(settings: Any) -> dict[str, Any]:
    """Return settings as a bundle stores them, which a new setting leaves as they were."""
    always = ALWAYS_STATED[type(settings).__name__].split()
    return {
        field.name: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if field.name in always or getattr(settings, field.name) != field.default
    }


def upgrade_latents(stored: np.ndarray, latents: LatentSpec) -> np.ndarray:
    """Format 2 stored a pixel as one number, whose digits in base 256 were its channels."""
    if latents.num_codes or stored.ndim == 4:
        return stored
    return stored[..., None].view(np.uint8)[..., : latents.channels]
