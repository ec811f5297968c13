"""The settings under `dalle.model`, which are those of the family that `type` names."""

from collections.abc import Collection, Mapping
from typing import Any

from flows.config import settings
from infra.errors import UserError
from models.config import GeneratorConfig
from models.errors import ModelError
from models.generators import family_named

PLACE = "dalle.model"
_ONLY_IN_FORMAT_2 = {"patch_size", "stages", "condition_norm", "caption_modulation", "z_loss"}
"""No family has all of these, but every config that format 2 stored with a run does."""


def build_generator(values: Mapping[str, Any], from_recipe: Collection[str]) -> GeneratorConfig:
    """Validate the settings, and refuse by name any that only another family has.

    A config may build on a recipe for another family, whose dotted keys are `from_recipe`.
    """
    try:
        family = family_named(str(values.get("type", GeneratorConfig.type)))
    except ModelError as error:
        raise UserError(f"{PLACE}: {error}") from None
    of_others = dict(settings.fields(GeneratorConfig)).keys() - family.own_settings(values)
    is_stored = values.keys() >= _ONLY_IN_FORMAT_2
    for name in sorted(values.keys() & of_others):
        if not is_stored and f"{PLACE}.{name}" not in from_recipe:
            raise UserError(
                f"A {family.noun} has no setting {PLACE}.{name}. Leave it out, or change "
                f"{PLACE}.type."
            )
    kept = {name: value for name, value in values.items() if name not in of_others}
    return settings.build(family.config_class, kept, place=PLACE)
