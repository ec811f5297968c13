"""Going on from a model that exists: which one `dalle.init` means, and what is taken over."""

import json
import logging
import math
from collections.abc import Collection
from dataclasses import asdict, replace

from infra import storage
from infra.errors import UserError
from infra.storage.manifest import Manifest
from infra.tracking import registry
from infra.tracking.registry import CHAMPION
from models.config import GeneratorConfig
from models.spec import ModelSpec
from models.tasks import TASKS
from tasks.artifacts.keys import keyed
from tasks.artifacts.migrations.ignored_settings import key_under
from tasks.artifacts.stored_models import find_model
from tasks.reporting import say
from tasks.stages.train_dalle.config import DalleSettings, TaskWeights, TextConfig
from tasks.stages.train_vae.config import VaeSettings
from tasks.training.config import TrainConfig
from tasks.training.schedule import DEFAULT_STEPS

_REHEARSAL = 0.15
"""The weight of a parent's task that was not asked for, as a share of the weights that were set.
A task that is never practised is forgotten."""


def pin(
    vae: VaeSettings, dalle: DalleSettings, name: str, request: dict[str, str], root: str
) -> DalleSettings:
    """Replace an alias in `dalle.init` by what it meant when this request was first made.

    `request` names the data and the seed. Each promotion moves the alias, so without this the same
    request would have a new parent every time, and retraining would never settle.
    """
    init = dalle.init
    if init != CHAMPION and not (init and registry.is_registry_uri(init) and "@" in init):
        return dalle
    settings = {"vae": keyed(vae), "dalle": keyed(dalle), "retrain": keyed(dalle.retrain)}
    key = key_under(root, "request", 1, request | {"name": name, "init": init}, settings)
    uri = storage.join(root, "requests", key)
    if (pinned := Manifest.find(uri)) is None:
        version = registry.holder(name, CHAMPION) if init == CHAMPION else registry.resolve(init)
        copy = version and find_model(version.uri).copy_to(root)
        details = {"sources": {"parent": storage.relative(copy.uri, root)} if copy else {}}
        pinned = Manifest(uri, "request", key, request, settings, details=details).commit()
    if not pinned.details["sources"]:
        return replace(dalle, init=dalle.retrain.start)
    train = shortened(dalle) if init == CHAMPION else dalle.train
    return replace(dalle, init=storage.join(root, pinned.details["sources"]["parent"]), train=train)


def likely_parent(dalle: DalleSettings, name: str) -> str | None:
    """Say what `dalle.init` means now, for the checks that come before the data are known."""
    if dalle.init != CHAMPION:
        return dalle.init
    champion = registry.holder(name, CHAMPION)
    return champion.uri if champion else dalle.retrain.start


def shortened(dalle: DalleSettings) -> TrainConfig:
    """Return the schedule on which a champion is trained further."""
    train = dalle.train
    share = dalle.retrain.length
    steps = train.steps or (None if train.epochs or train.hours else DEFAULT_STEPS)
    return replace(
        train,
        steps=steps and math.ceil(share * steps),
        epochs=train.epochs and share * train.epochs,
        hours=train.hours and share * train.hours,
        warmup_steps=round(share * train.warmup_steps),
        lr=dalle.retrain.lr * train.lr,
    )


def inherit(
    vae: VaeSettings,
    dalle: DalleSettings,
    root: str,
    given: Collection[str] = (),
    from_recipe: Collection[str] = (),
) -> tuple[VaeSettings, DalleSettings]:
    """Return the settings with the parent's parts in place, and copy the parent under `root`.

    `given` has the dotted keys that were set, which hold wherever the parent's weights allow.
    Those `from_recipe` may be for another family than the parent's.
    """
    if not dalle.init:
        check_lora_has_parent(dalle)
        return vae, dalle
    stored = find_model(dalle.init)
    parent = stored.spec
    copy = stored.copy_to(root)
    weights = asdict(dalle.tasks)
    rehearsal = _REHEARSAL * sum(weights.values())
    unset = [task for task in parent.tasks if f"dalle.tasks.{task}" not in given]
    weights |= {task: rehearsal for task in unset if not weights[task]}
    model = inherited_architecture(parent, dalle, given, from_recipe)
    is_conditioned = any(weight and TASKS[task].condition for task, weight in weights.items())
    if is_conditioned and not parent.condition_channels:
        model = parent.family.with_first_condition(model)
    text = replace(inherited_text(parent, dalle, given), tokenizer=copy.files["tokenizer.json"].url)
    lora = dalle.lora
    if lora.rank and parent.lora:  # Its adapters are trained further.
        lora = replace(lora, rank=parent.lora["rank"], alpha=parent.lora["alpha"])
    # A recipe that names a family does so only to have that family's settings.
    chosen = set(given) - ({"dalle.model.type"} & set(from_recipe))
    unused = [
        f"{group}.{name} is {used[name]}"
        for group, wanted, used in [
            ("vae.model", asdict(vae.model), asdict(parent.autoencoder.config)),
            ("dalle.model", asdict(dalle.model), asdict(model)),
            ("dalle.lora", keyed(dalle.lora), keyed(lora)),
        ]
        for name in sorted(wanted.keys() & used.keys())
        if f"{group}.{name}" in chosen and json.dumps(wanted[name]) != json.dumps(used[name])
    ]
    if unused:
        say(f"The parent's architecture holds, so {', '.join(unused)}.", logging.WARNING)
    tasks = TaskWeights(**weights)
    dalle = replace(dalle, init=copy.uri, tasks=tasks, model=model, text=text, lora=lora)
    return replace(vae, reuse=copy.uri), dalle


def inherited_architecture(
    parent: ModelSpec, dalle: DalleSettings, given: Collection[str], from_recipe: Collection[str]
) -> GeneratorConfig:
    """Return the parent's, with the regularisers that were set. Refuse what its family lacks."""
    changes = {}
    for name, value in asdict(dalle.model).items():
        key = f"dalle.model.{name}"
        if key not in given:
            continue
        if name in parent.family.regularisers:
            changes[name] = value
        is_chosen = value != getattr(type(dalle.model), name) and key not in from_recipe
        if is_chosen and not hasattr(parent.config, name):
            raise UserError(f"The parent is a {parent.family.noun}, which has no {key}.")
    return replace(parent.config, **changes)


def inherited_text(parent: ModelSpec, dalle: DalleSettings, given: Collection[str]) -> TextConfig:
    """Return the settings for text, with the parent's limit on tokens unless one was set."""
    if "dalle.text.max_tokens" in given:
        return dalle.text
    return replace(dalle.text, max_tokens=parent.max_text_tokens)


def check_lora_has_parent(dalle: DalleSettings) -> None:
    if dalle.lora.rank:
        raise UserError(
            "dalle.lora.rank needs a model to adapt. Set dalle.init, or with init=champion and no "
            "champion yet, dalle.retrain.start."
        )
