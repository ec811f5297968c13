"""The settings under `vae`, of which each kind of autoencoder has only some."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from infra.errors import UserError
from models.config import VaeConfig
from models.errors import ModelError
from models.io.migrations import ALWAYS_STATED
from models.spec import autoencoder_kind
from tasks.stages.train_vae.config import VaeSettings

_IN_EVERY_STORED_CONFIG = set(ALWAYS_STATED["VaeConfig"].split())


def with_kinds_defaults(vae: Any) -> Any:
    """Add the defaults that `vae.model.type` brings to the unvalidated values under `vae`."""
    model = vae.get("model") if isinstance(vae, Mapping) else None
    if not isinstance(model, Mapping):
        return vae
    try:
        kind = autoencoder_kind(str(model.get("type", VaeConfig.type)))
    except ModelError as error:
        raise UserError(str(error)) from None
    return {**vae, "model": {**kind.defaults, **model}}


def refuse_unused(vae: VaeSettings, chosen: Collection[str]) -> None:
    """Refuse by name a setting that this kind of autoencoder would ignore.

    `chosen` has the dotted keys that the user set. A recipe's may be for another kind, and so may
    those of the config that was stored with a run, which states every setting.
    """
    if not vae.is_trained or all(f"vae.model.{name}" in chosen for name in _IN_EVERY_STORED_CONFIG):
        return
    model = vae.model
    kind = autoencoder_kind(model.type)
    unused = [
        f"vae.model.{each.name}"
        for each in fields(model)
        if each.name not in ("type", *kind.settings) and getattr(model, each.name) != each.default
    ]
    if vae.min_code_usage not in (0, VaeSettings.min_code_usage):
        unused += [] if kind.latents(model, 3).num_codes else ["vae.min_code_usage"]
    if refused := [key for key in unused if key in chosen]:
        raise UserError(
            f"vae.model.type={model.type} has no setting {' or '.join(refused)}. Leave "
            f"{'those' if refused[1:] else 'it'} out, or change vae.model.type."
        )
